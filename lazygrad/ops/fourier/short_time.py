"""The short-time Fourier transform, and its inverse."""

from __future__ import annotations

from lazygrad.core import autocast
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite
from lazygrad.core.layout.strides import is_contiguous
from lazygrad.core.layout.unknown import is_unknown
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_strides
from lazygrad.graph import build
from lazygrad.graph.routines.fourier import Signal
from lazygrad.graph.value import Value
from lazygrad.ops.fourier.transforms import transform
from lazygrad.ops.neural.padding import pad
from lazygrad.ops.pointwise.complex_parts import view_as_real

__all__ = ["istft", "stft", "_ShortTimeMethods"]

LEAST_COVER = 1e-11  # of a sample by the squares of the windows. With less, `istft` cannot recover it.


def _framing(
    name: str, x: Tensor, n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None
) -> tuple[int, Tensor]:
    """The step between frames, and the window in the middle of `n_fft` zeros."""
    hop, width = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    if hop <= 0 or not 0 < width <= n_fft:
        raise RuntimeError(f"{name}: expected hop_length > 0 and 0 < win_length <= n_fft, not {hop}, {width}, {n_fft}")
    if window is None:
        window = x.new_ones(width, dtype=x.dtype.to_real())
    elif window.shape != (width,):
        raise RuntimeError(f"{name}: expected a 1D window of size win_length={width}, not {tuple(window.shape)}")
    before = (n_fft - width) // 2
    return hop, window if width == n_fft else pad(window, (before, n_fft - width - before))


@unknown_batch_strides
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The spectra of a signal's overlapping frames, as (batch, frequency, frame). The batch is optional."""
    input, window = autocast.widened(input, window, on="cpu")
    is_complex = input.dtype.is_complex or (window is not None and window.dtype.is_complex)
    if return_complex is None and not is_complex:
        raise RuntimeError("stft requires the return_complex parameter be given for real inputs")
    if not input.dtype.is_inexact or input.ndim not in (1, 2):
        raise RuntimeError(f"stft: expected a 1D or 2D tensor of floats, not {input.dtype.name}{list(input.shape)}")
    if is_complex and onesided:
        raise RuntimeError("stft: Cannot have onesided output if window or input is complex")
    if center and align_to_window is not None:
        raise RuntimeError("stft: align_to_window should only be set when center = false")
    if align_to_window:
        raise NotImplementedError("stft: align_to_window=True is not supported")
    hop, window = _framing("stft", input, n_fft, hop_length, win_length, window)
    signal = pad(input.unsqueeze(-2), (n_fft // 2, n_fft // 2), pad_mode).squeeze(-2) if center else input
    if n_fft > signal.shape[-1]:
        raise RuntimeError(f"stft: expected 0 < n_fft <= {signal.shape[-1]}, but got n_fft={n_fft}")
    kind = Signal.COMPLEX if is_complex or (onesided is not None and not onesided) else Signal.REAL
    # PyTorch takes the frames with `as_strided`, whose gradient has the signal's strides.
    is_row_major = is_contiguous(signal) and not is_unknown(signal)
    frames = (signal.unfold if is_row_major else unknown_gradient_strides(signal.unfold))(-1, n_fft, hop) * window
    spectra = transform(frames, None, -1, "ortho" if normalized else None, kind, False).transpose(-2, -1)
    return spectra if return_complex is None or return_complex else view_as_real(spectra)


def _overlapped(frames: Value, *, hop: int) -> Value:
    *_, count, width = frames.shape
    return build.fold(frames, frames.ndim - 2, width + hop * (count - 1), hop)


_overlap_add = Composite(_overlapped, "istft")


@unknown_gradient_strides
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is nearest to the input. It reads a value, to raise if the windows leave a gap."""
    if not input.dtype.is_complex or input.ndim not in (2, 3) or 0 in input.shape:
        raise RuntimeError(
            f"istft: expected complex spectra in 2 or 3 dimensions, not {input.dtype}{list(input.shape)}"
        )
    bins, count = input.shape[-2:]
    is_half = bins != n_fft if onesided is None else onesided
    if bins != (n_fft // 2 + 1 if is_half else n_fft):
        raise RuntimeError(f"istft: {bins} frequencies do not fit n_fft={n_fft} with onesided={is_half}")
    hop, window = _framing("istft", input, n_fft, hop_length, win_length, window)
    if hop > (win_length or n_fft):
        raise RuntimeError(f"istft: expected 0 < hop_length <= win_length, but got hop_length={hop}")
    if is_half if return_complex else window.dtype.is_complex:
        raise RuntimeError("istft: a complex window needs return_complex=True, and that needs spectra with both sides")
    kind = Signal.COMPLEX if return_complex else Signal.HERMITIAN
    frames = transform(input.transpose(-2, -1), n_fft, -1, "ortho" if normalized else None, kind, True)
    signal, cover = (_overlap_add(x, hop=hop) for x in (frames * window, (window * window).expand(count, n_fft)))
    start = n_fft // 2 if center else 0
    stop = len(cover) - start if length is None else start + length
    signal, cover = signal[..., start:stop], cover[start:stop]
    if cover.abs().min() < LEAST_COVER:
        raise RuntimeError("istft: the windows, overlapped and added, have a zero, so the signal cannot be recovered")
    missing = stop - start - len(cover)
    return pad(signal / cover, (0, missing)) if missing else signal / cover


class _ShortTimeMethods:
    istft = istft
    stft = stft
