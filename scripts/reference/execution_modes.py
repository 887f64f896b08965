"""The execution modes of the reference, from typical HMR code to the fastest PyTorch setup."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExecutionMode:
    # uint8 batches normalized on the device, channels last, bf16, a fused optimizer, skinning of
    # only the keypoints' vertices, and no host synchronization between log steps.
    tuned: bool
    compile_mode: str | None = None
    # The entire training step, from the forward pass to the EMA update, is one CUDA graph.
    captures_step: bool = False

    @property
    def needs_cuda(self) -> bool:
        return self.captures_step

    @property
    def inference_compile_mode(self) -> str | None:
        """Inference is a single compiled function, so Inductor's own CUDA graphs cover it."""
        return "reduce-overhead" if self.captures_step else self.compile_mode


EXECUTION_MODES = {
    "plain": ExecutionMode(tuned=False),
    "tuned": ExecutionMode(tuned=True),
    "compiled": ExecutionMode(tuned=True, compile_mode="default"),
    "graphs": ExecutionMode(tuned=True, compile_mode="default", captures_step=True),
}
