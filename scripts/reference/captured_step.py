"""A training step that is captured once and then replayed as one CUDA graph."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

# These compile, select cuDNN's algorithms and create library handles, which capture forbids.
EAGER_STEP_COUNT = 2


class CapturedStep:
    """Each call to `run` performs exactly one update: eagerly at first, then by replay."""

    def __init__(
        self, compute_step: Callable[[list[Tensors]], Tensors], clear_gradients: Callable[[], None]
    ) -> None:
        """`compute_step` maps micro-batches to metrics, without synchronizing with the host."""
        self.compute_step, self.clear_gradients = compute_step, clear_gradients
        # Autograd nodes and cuBLAS workspaces belong to a stream, so warm-up and capture share one.
        self.capture_stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.static_batches: list[Tensors] = []
        self.metrics: Tensors = {}
        self.step_count = 0
        self.previous_step_end = torch.cuda.Event()

    def run_step(self, batches: list[Tensors]) -> Tensors:
        """`batches` are on the device. The next call overwrites the returned metrics."""
        self._copy_to_static_buffers(batches)
        if self.step_count < EAGER_STEP_COUNT:
            self._run_eagerly()
        else:
            self.graph = self.graph or self._capture_graph()
            self.graph.replay()
        self.step_count += 1

        # A replay returns at once. Without this wait the host would queue hundreds of steps, each
        # holding an uploaded batch; with it, the next upload still overlaps the current step.
        step_end = torch.cuda.current_stream().record_event()
        self.previous_step_end.synchronize()
        self.previous_step_end = step_end
        return self.metrics

    def _copy_to_static_buffers(self, batches: list[Tensors]) -> None:
        if not self.static_batches:
            self.static_batches = [
                {name: torch.empty_like(value) for name, value in batch.items()}
                for batch in batches
            ]
        for static_batch, batch in zip(self.static_batches, batches, strict=True):
            for name, buffer in static_batch.items():
                if batch[name].shape != buffer.shape:
                    raise ValueError(
                        f"batch[{name!r}] has shape {list(batch[name].shape)}, "
                        f"but the CUDA graph's input has shape {list(buffer.shape)}"
                    )
                buffer.copy_(batch[name])

    def _run_eagerly(self) -> None:
        self.capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.capture_stream):
            self.metrics = self.compute_step(self.static_batches)
        torch.cuda.current_stream().wait_stream(self.capture_stream)

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        # The graph allocates from a private pool, so memory cached by the warm-up would stay
        # reserved and unused.
        torch.cuda.synchronize()
        self.clear_gradients()
        gc.collect()
        torch.cuda.empty_cache()

        graph = torch.cuda.CUDAGraph()
        # In the default mode, the loader's pin-memory thread would invalidate the capture.
        with torch.cuda.graph(graph, stream=self.capture_stream, capture_error_mode="thread_local"):
            self.metrics = self.compute_step(self.static_batches)
        return graph
