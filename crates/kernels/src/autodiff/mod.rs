//! Registers a kernel's output in Burn's autodiff graph, with a custom backward pass.

mod parameter_chain;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard};

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::{
    Autodiff, Backend, BackendTensor, DispatchKindConversion, DispatchTensor, DispatchTensorKind,
    Flex,
};
use burn::tensor::Tensor;

use crate::{GradientBuffer, GradientReducer};
use parameter_chain::{GradientHook, append_parameter};

/// The inputs of an operation, by position, as its backward pass sees them.
pub trait Inputs {
    /// Whether the input needs a gradient.
    fn requires_grad(&self, input: usize) -> bool;

    /// Removes and returns the gradient that other fused operations accumulated for `input`, so
    /// that a kernel can add to it in place. A residual block's fork then needs no separate
    /// addition.
    fn take_gradient(&mut self, input: usize) -> Option<DispatchTensor>;

    /// Adds to the input's gradient, if it needs one.
    fn accumulate_gradient(&mut self, input: usize, gradient: DispatchTensor);

    /// If the input is a parameter, tries to add `dyᵀ · x` to its range of the gradient buffer.
    fn try_add_linear_gradient(&self, input: usize, x: &Tensor<2>, dy: &Tensor<2>) -> bool;
}

/// An operation's input: `None` if it is absent or needs no gradient.
pub type Input = Option<DispatchTensor>;

/// Splits a tensor into its values, for a kernel, and its node in the graph.
pub fn detach_input<const D: usize>(tensor: Tensor<D>) -> (Tensor<D>, Input) {
    let input =
        (tensor.is_autodiff() && tensor.is_tracked()).then(|| tensor.clone().into_dispatch());
    (tensor.without_autodiff(), input)
}

/// Evaluates `$body` with `$backend` as the type of the backend of `$kind`, an untracked tensor's kind.
macro_rules! with_backend {
    ($kind:expr, $backend:ident => $body:expr) => {
        match $kind {
            DispatchTensorKind::Flex(_) => {
                type $backend = Flex;
                $body
            }
            #[cfg(feature = "libtorch")]
            #[allow(deprecated, reason = "see the libtorch module")]
            DispatchTensorKind::LibTorch(_) => {
                type $backend = burn::backend::LibTorch;
                $body
            }
            #[cfg(feature = "wgpu")]
            DispatchTensorKind::Cube(_) => {
                type $backend = burn::backend::Cube;
                $body
            }
            _ => unreachable!(
                "kernels return untracked tensors of a backend that `open_backend` returns"
            ),
        }
    };
}

/// The fused operations of one forward pass.
#[derive(Clone, Default)]
pub struct Tape(Arc<Mutex<TapeState>>);

#[derive(Default)]
struct TapeState {
    /// The nodes known to hold a gradient. Burn has no query for that, and panics on a miss.
    nodes_with_gradient: HashSet<NodeId>,
    /// Where the gradient of each parameter's leaf goes.
    parameters: HashMap<NodeId, (Arc<dyn GradientBuffer>, usize)>,
    /// The last parameter that was created for a reducer.
    chain_end: Option<DispatchTensor>,
}

impl Tape {
    fn lock(&self) -> MutexGuard<'_, TapeState> {
        self.0.lock().expect("no panic holds this lock")
    }

    /// Makes untracked `values` a leaf, whose gradient belongs at `offset` of `buffer`.
    pub fn create_parameter<const D: usize>(
        &self,
        values: Tensor<D>,
        buffer: Arc<dyn GradientBuffer>,
        offset: usize,
    ) -> Tensor<D> {
        let leaf = values.clone().autodiff().require_grad();
        self.register_parameter(values, &leaf, buffer, offset);
        leaf
    }

    /// As [`create_parameter`](Self::create_parameter), but the gradient goes to `reducer` as soon
    /// as it is complete. The loss must pass through [`attach_parameters`](Self::attach_parameters).
    pub fn create_reduced_parameter<const D: usize>(
        &self,
        values: Tensor<D>,
        reducer: Arc<GradientReducer>,
        offset: usize,
    ) -> Tensor<D> {
        let (len, buffer) = (
            values.dims().iter().product::<usize>(),
            reducer.buffer.clone(),
        );
        let range = offset..offset + len;
        reducer.register_parameter(&range);
        let hook: GradientHook = Box::new(move |gradient| {
            let flatten_gradient =
                |gradient: DispatchTensor| Tensor::<D>::from_dispatch(gradient).reshape([len]);
            reducer.complete_parameter(&range, gradient.map(flatten_gradient));
        });
        let end = self.lock().chain_end.take();
        let end = end.unwrap_or_else(|| values.clone().autodiff().require_grad().into_dispatch());
        let untracked = values.clone().into_dispatch();
        let end = with_backend!(untracked.kind, B => append_parameter::<B>(end, untracked, hook));
        let parameter = Tensor::from_dispatch(end.clone());
        self.lock().chain_end = Some(end);
        self.register_parameter(values, &parameter, buffer, offset);
        parameter
    }

    fn register_parameter<const D: usize>(
        &self,
        values: Tensor<D>,
        parameter: &Tensor<D>,
        buffer: Arc<dyn GradientBuffer>,
        offset: usize,
    ) {
        let tracked = parameter.clone().into_dispatch();
        let id = with_backend!(values.into_dispatch().kind, B => unwrap_primitive::<Autodiff<B>>(tracked).id());
        self.lock().parameters.insert(id, (buffer, offset));
    }

    /// Returns `loss`, such that its backward pass completes every reduced parameter.
    pub fn attach_parameters(&self, loss: Tensor<1>) -> Tensor<1> {
        let Some(chain_end) = self.lock().chain_end.take() else {
            return loss;
        };
        let (values, input) = detach_input(loss);
        self.record([input, Some(chain_end)], values, |gradient, inputs| {
            inputs.accumulate_gradient(0, gradient.into_dispatch())
        })
    }

    /// Makes `output` a function of `inputs`. `backward` gets the output's gradient.
    pub fn record<const D: usize, const N: usize>(
        &self,
        inputs: [Input; N],
        output: Tensor<D>,
        backward: impl FnOnce(Tensor<D>, &mut dyn Inputs) + Send + 'static,
    ) -> Tensor<D> {
        if inputs.iter().all(Option::is_none) {
            return output;
        }
        let node = FusedNode {
            tape: self.clone(),
            backward_fn: Box::new(|gradient, inputs| {
                backward(Tensor::from_dispatch(gradient), inputs)
            }),
        };
        let constant = output.clone().autodiff().into_dispatch();
        let inputs = inputs.map(|input| input.unwrap_or_else(|| constant.clone()));
        let output = output.into_dispatch();
        let output = with_backend!(output.kind, B => node.attach::<B, N>(inputs, output));
        Tensor::from_dispatch(output)
    }
}

type BackwardFn = Box<dyn FnOnce(DispatchTensor, &mut dyn Inputs) + Send>;

struct FusedNode {
    tape: Tape,
    backward_fn: BackwardFn,
}

impl fmt::Debug for FusedNode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("fused operation")
    }
}

fn unwrap_primitive<B: Backend>(tensor: DispatchTensor) -> B::FloatTensorPrimitive
where
    DispatchTensor: DispatchKindConversion<B>,
{
    DispatchTensor::try_into_backend(tensor)
        .expect("an operation's tensors share a backend")
        .float()
}

fn wrap_primitive<B: Backend>(primitive: B::FloatTensorPrimitive) -> DispatchTensor
where
    DispatchTensor: DispatchKindConversion<B>,
{
    DispatchTensor::from_backend(BackendTensor::<B>::Float(primitive))
}

impl FusedNode {
    fn attach<B: Backend, const N: usize>(
        self,
        inputs: [DispatchTensor; N],
        output: DispatchTensor,
    ) -> DispatchTensor
    where
        DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
    {
        let nodes = inputs.map(|input| unwrap_primitive::<Autodiff<B>>(input).node());
        let prepared = Backward::<B, N>::prepare::<NoCheckpointing>(self, nodes);
        wrap_primitive::<Autodiff<B>>(
            prepared
                .compute_bound()
                .stateless(unwrap_primitive::<B>(output)),
        )
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for FusedNode
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let gradient = wrap_primitive::<B>(gradients.consume::<B>(&ops.node));
        (self.backward_fn)(
            gradient,
            &mut Parents::<B, N> {
                ops,
                gradients,
                tape: self.tape,
                backend: PhantomData,
            },
        );
    }
}

struct Parents<'a, B, const N: usize> {
    ops: Ops<(), N>,
    gradients: &'a mut Gradients,
    tape: Tape,
    backend: PhantomData<B>,
}

impl<B: Backend, const N: usize> Inputs for Parents<'_, B, N>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn requires_grad(&self, input: usize) -> bool {
        self.ops.parents[input].is_some()
    }

    fn take_gradient(&mut self, input: usize) -> Option<DispatchTensor> {
        // Burn returns a copy of a leaf's gradient and retains the original, so it would count
        // twice.
        let node = self.ops.parents[input]
            .as_ref()
            .filter(|node| !node.parents.is_empty())?;
        let has_gradient = self.tape.lock().nodes_with_gradient.remove(&node.id);
        has_gradient.then(|| wrap_primitive::<B>(self.gradients.consume::<B>(node)))
    }

    fn accumulate_gradient(&mut self, input: usize, gradient: DispatchTensor) {
        if let Some(node) = &self.ops.parents[input] {
            self.gradients
                .register::<B>(node.id, unwrap_primitive::<B>(gradient));
            self.tape.lock().nodes_with_gradient.insert(node.id);
        }
    }

    fn try_add_linear_gradient(&self, input: usize, x: &Tensor<2>, dy: &Tensor<2>) -> bool {
        let node = self.ops.parents[input].as_ref();
        let parameter = node.and_then(|node| self.tape.lock().parameters.get(&node.id).cloned());
        parameter.is_some_and(|(buffer, offset)| buffer.try_add_linear_gradient(offset, x, dy))
    }
}
