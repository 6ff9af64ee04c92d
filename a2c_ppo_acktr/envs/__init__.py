"""The environment backends. Workers import this package, so this file never imports torch.

A backend is a subclass of ``EnvBatch`` (``base.py``), named in ``backends.py``. It owns packets
(``transport/packet.py``), which have a row for each slot, and it must write two methods:

- ``_reset()`` starts every slot from its seed. It writes ``obs``, ``[slots, *shape]`` for each
  part, and ``action_mask``, ``[slots, options]``, and it sets ``first`` and ``live``.
- ``_finish_step(lane)`` reads ``actions``, ``[slots, width]``, and steps. It writes ``reward``,
  ``terminated`` and ``truncated``, each ``[slots]``, and then the next observation as ``_reset``
  does. A slot whose episode ends starts its next one at once. If it was truncated, its last
  observation goes to ``final_obs``.

Saving, overlapping steps, ``get_attr`` and closing are optional; see the end of ``base.py``. For a
library that steps a whole batch, ``BatchWriter`` (``writer.py``) keeps the flags, scores and infos.
"""
