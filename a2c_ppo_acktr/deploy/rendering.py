"""Takes pictures of an environment, and shows them in a window or writes them to a video."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes.util import find_library
from fractions import Fraction
from typing import Any

import numpy as np

from a2c_ppo_acktr.core.errors import UsageError, missing_extra
from a2c_ppo_acktr.core.plugins import user_traceback
from a2c_ppo_acktr.envs.base import Env
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.runs.outputs import Output

_SMALLEST_SIDE = 400  # smaller pictures are enlarged by a whole factor
_NO_DISPLAY = "There is no display to open a window on. Write a file instead: --video out.mp4"
_USUAL_STEPS_PER_SECOND = 30.0
_CONTRACT = "It must take render_mode='rgb_array', and then return an image from render()."
_OPENGL_HINT = (
    "Without a display, MuJoCo draws with EGL or OSMesa. On Debian or Ubuntu, run: apt-get install "
    "libegl1 libgl1 libgl1-mesa-dri; or install libosmesa6 and set MUJOCO_GL=osmesa."
)


@contextmanager
def recording(video: Output, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield ``add(picture)``. Ctrl-C and SIGTERM keep what there is; an error keeps nothing."""
    try:
        import av
    except ImportError:
        raise missing_extra("--video", "enjoy") from None
    kind, stop = video.path.suffix.lower()[1:], None
    with video.writing() as partial, av.open(str(partial.absolute()), "w", format=kind) as file:
        encoder = _VideoEncoder(av, file, kind == "gif", fps)
        try:
            yield encoder.add
        except (KeyboardInterrupt, SystemExit) as signal:
            if not encoder.count:
                raise
            stop = signal
        encoder.finish()
    if stop is not None:
        raise stop


class _VideoEncoder:
    """Encodes an MP4 or a GIF as the pictures come, so that a long one takes no memory."""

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
        """Give a picture its own 256 colours, since the encoder's fixed ones are coarse."""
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


class WindowClosed(Exception):
    """Raised when the user closes the window."""


def require_display() -> None:
    signs = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    if sys.platform == "linux" and not any(map(os.environ.get, signs)):
        raise UsageError(_NO_DISPLAY)


@contextmanager
def window(title: str, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield ``show(picture)``, which raises ``WindowClosed`` after Escape or the close button."""
    # Or SDL draws with OpenGL, and takes the context away from a simulator that does too.
    os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    try:
        import pygame
    except ImportError:
        raise missing_extra("A window", "enjoy") from None
    try:
        pygame.display.init()
    except pygame.error:
        raise UsageError(_NO_DISPLAY) from None
    clock = pygame.time.Clock()

    def show(picture: np.ndarray) -> None:
        for event in pygame.event.get():
            if event.type == pygame.QUIT or getattr(event, "key", None) == pygame.K_ESCAPE:
                raise WindowClosed
        height, width, _ = picture.shape
        zoom = -(-_SMALLEST_SIDE // max(height, width))
        screen = pygame.display.get_surface()
        if screen is None:
            screen = pygame.display.set_mode((width * zoom, height * zoom), pygame.RESIZABLE)
            pygame.display.set_caption(title)
        surface = pygame.surfarray.make_surface(picture.swapaxes(0, 1))
        screen.blit(pygame.transform.scale(surface, screen.get_size()), (0, 0))
        pygame.display.flip()
        clock.tick(fps)

    try:
        # When it cannot reach the display, SDL falls back on a driver that shows nothing.
        unseen = pygame.display.get_driver() in ("offscreen", "dummy")
        if unseen and not os.environ.get("SDL_VIDEODRIVER"):
            raise UsageError(_NO_DISPLAY)
        yield show
    finally:
        pygame.display.quit()


def prepare_rendering(offscreen: bool) -> None:
    """Call before a simulator is imported, which is when it reads these variables."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not offscreen or sys.platform != "linux":
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    # Naming a library that is missing would break the import of MuJoCo itself.
    for library in ("EGL", "OSMesa"):
        if not os.environ.get("MUJOCO_GL") and find_library(library):
            os.environ["MUJOCO_GL"] = library.lower()


def make_rendering(factory: EnvFactory) -> Env:
    """Build the environment for rendering. It is known to build without a render mode."""
    try:
        return factory.make(render_mode="rgb_array")
    except Exception as error:
        raise _cannot_render(factory.name, error) from None


def take_picture(env: Env, name: str) -> np.ndarray:
    """Return ``[height, width, 3]`` bytes, from a grey, RGB or RGBA image."""
    try:
        image = env.render()
    except Exception as error:
        raise _cannot_render(name, error) from None
    picture = np.asarray(image)
    if picture.ndim == 2:
        picture = picture[..., None]
    if picture.ndim != 3 or picture.shape[2] not in (1, 3, 4) or not picture.size:
        found = f"an array of shape {picture.shape}" if picture.ndim else f"{image!r:.40}"
        raise UsageError(f"{name} cannot render: render() returned {found}. {_CONTRACT}")
    if picture.dtype.kind in "fb" and picture.max() <= 1:
        picture = picture * 255.0
    colours = picture.repeat(3, 2) if picture.shape[2] == 1 else picture[..., :3]
    return np.ascontiguousarray(colours.clip(0, 255), np.uint8)


def steps_per_second(env: Env) -> float:
    return float(env.metadata.get("render_fps") or _USUAL_STEPS_PER_SECOND)


def _cannot_render(name: str, error: Exception) -> UsageError:
    if "pygame is not installed" in str(error):
        return missing_extra(f"Drawing {name}", "enjoy")
    trace = user_traceback(error)
    if "mujoco" in trace.lower() and "render_mode" not in str(error):
        return UsageError(f"{name} cannot render: {error!s:.200}\n{_OPENGL_HINT}")
    return UsageError(f"{name} cannot render. {_CONTRACT}\n{trace}")
