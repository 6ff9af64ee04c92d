"""Encodes pictures into an MP4 or a GIF as they come, so that a long one takes no memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from a2c_ppo_acktr.deploy.outputs import replacing
from a2c_ppo_acktr.errors import missing_extra


@contextmanager
def recording(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield ``add(picture)``. Ctrl-C and SIGTERM keep what there is; an error keeps nothing."""
    try:
        import av
    except ImportError:
        raise missing_extra("--video", "enjoy") from None
    kind, stop = path.suffix.lower()[1:], None
    with replacing(path) as partial, av.open(str(partial.absolute()), "w", format=kind) as file:
        encoder = _Encoder(av, file, kind == "gif", fps)
        try:
            yield encoder.add
        except (KeyboardInterrupt, SystemExit) as signal:
            if not encoder.count:
                raise
            stop = signal
        encoder.finish()
    if stop is not None:
        raise stop


class _Encoder:
    def __init__(self, av: Any, file: Any, is_gif: bool, fps: float) -> None:
        self._av, self._file, self._is_gif = av, file, is_gif
        self._rate = Fraction(fps).limit_denominator(1000)
        h264 = "libx264" if "libx264" in av.codecs_available else "mpeg4"
        self._stream = file.add_stream("gif" if is_gif else h264, rate=self._rate)
        self._stream.pix_fmt = "pal8" if is_gif else "yuv420p"
        if is_gif:  # or it writes only the changed indices, even where the palette has changed
            self._stream.options = {"gifflags": "0"}
        self._palettes: Any = None
        self.count = 0

    def add(self, picture: np.ndarray) -> None:
        stream = self._stream
        if not self._is_gif:  # the colour planes are half the size, so both sides must be even
            height, width, _ = picture.shape
            picture = np.pad(picture, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        if not self.count:
            stream.height, stream.width, _ = picture.shape
        frame = self._av.VideoFrame.from_ndarray(picture, format="rgb24")
        frame = frame.reformat(stream.width, stream.height)  # in case the size has changed
        frame.pts, frame.time_base = self.count, 1 / self._rate
        self._file.mux(stream.encode(self._with_palette(frame) if self._is_gif else frame))
        self.count += 1

    def finish(self) -> None:
        self._file.mux(self._stream.encode(None))

    def _with_palette(self, frame: Any) -> Any:
        """Each picture gets its own 256 colours: the encoder's fixed ones are coarse."""
        if self._palettes is None:
            self._palettes = graph = self._av.filter.Graph()
            source = graph.add_buffer(
                width=frame.width, height=frame.height, format="rgb24", time_base=frame.time_base
            )
            split, choose = graph.add("split"), graph.add("palettegen", "stats_mode=single")
            paint = graph.add("paletteuse", "new=1:dither=none")
            source.link_to(split)
            split.link_to(paint, 0, 0)
            split.link_to(choose, 1, 0)
            choose.link_to(paint, 0, 1)
            paint.link_to(graph.add("buffersink"))
            graph.configure()
        self._palettes.push(frame)
        return self._palettes.pull()
