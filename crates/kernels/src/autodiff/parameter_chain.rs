//! Parameters whose gradients are reported during the backward pass.
//!
//! Burn runs nodes by descending depth. A leaf has depth 0, so it would run last, as would a
//! reshape of it. These parameters are instead links of a chain that grows with each parameter that
//! the forward pass reads. The chain outgrows the activations' own depth, so a parameter's node
//! runs right after its last consumer. The loss depends on the chain, so every node runs, even if
//! its parameter does not affect the loss.

use std::fmt;
use std::sync::mpsc;

use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::{Autodiff, Backend, DispatchKindConversion, DispatchTensor};

use super::{unwrap_primitive, wrap_primitive};

/// The chain's growth per parameter. It should exceed a model's sequential operations per
/// parameter; otherwise gradients are reported later than they could be.
const DEPTH_PER_PARAMETER: usize = 4;

/// Gets a parameter's gradient, if any was accumulated in the graph.
pub type GradientHook = Box<dyn FnOnce(Option<DispatchTensor>) + Send>;

/// A link that passes no gradient to its parent. A parameter's link has the hook, and receives its
/// own tensor: only with that can Burn be asked for a gradient that may be absent.
struct ChainLink(Option<(GradientHook, mpsc::Receiver<DispatchTensor>)>);

impl fmt::Debug for ChainLink {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("parameter chain link")
    }
}

impl<B: Backend> Backward<B, 1> for ChainLink
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    type State = ();

    fn backward(self, _: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        if let Some((hook, receiver)) = self.0 {
            let tensor = receiver
                .try_recv()
                .expect("it was sent when the link was made");
            let gradient = gradients.remove::<B>(&unwrap_primitive::<Autodiff<B>>(tensor));
            hook(gradient.map(wrap_primitive::<B>));
        }
    }
}

/// Appends untracked `values` to the chain that ends in `end`, and returns them as its new end.
pub fn append_parameter<B: Backend>(
    end: DispatchTensor,
    values: DispatchTensor,
    hook: GradientHook,
) -> DispatchTensor
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    let append_link = |end: DispatchTensor, link: ChainLink| {
        let parents = [unwrap_primitive::<Autodiff<B>>(end).node()];
        let prepared = Backward::<B, 1>::prepare::<NoCheckpointing>(link, parents);
        let values = unwrap_primitive::<B>(values.clone());
        wrap_primitive::<Autodiff<B>>(prepared.compute_bound().stateless(values))
    };
    let end = (1..DEPTH_PER_PARAMETER).fold(end, |end, _| append_link(end, ChainLink(None)));
    let (sender, receiver) = mpsc::channel();
    let parameter = append_link(end, ChainLink(Some((hook, receiver))));
    _ = sender.send(parameter.clone());
    parameter
}
