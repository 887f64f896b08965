//! Deferred reshapes and transposes.
//!
//! Models are channels-last, so every convolution is recorded between two transposes. Most other
//! operations accept any axis order and propagate it, so the next convolution's input is already NCHW.

use burn::tensor::DType;

use crate::dimension::{Dim, to_constant_dims};
use crate::graph_builder::{GraphBuilder, ValueId};

/// For each logical axis (Burn's), the physical axis (the ONNX value's) that stores it.
pub type AxisOrder = Vec<usize>;

/// The order of a tensor whose physical axes are its logical axes.
pub fn create_identity_order(rank: usize) -> AxisOrder {
    (0..rank).collect()
}

/// Reorders `items` from logical to physical axes.
pub fn scatter_by_order<T: Copy>(items: &[T], order: &[usize]) -> Vec<T> {
    let mut scattered = items.to_vec();
    for (&item, &axis) in items.iter().zip(order) {
        scattered[axis] = item;
    }
    scattered
}

/// A Burn tensor, as the value `id`, reshaped and then transposed.
#[derive(Debug, Clone)]
pub struct View {
    pub id: ValueId,
    pub dtype: DType,
    /// The logical shape.
    pub shape: Vec<Dim>,
    pub order: AxisOrder,
    /// The shape of `id`.
    stored_shape: Vec<Dim>,
}

impl View {
    /// A view of the value `id`, which stores the logical `shape` in `order`.
    pub fn new(id: ValueId, dtype: DType, shape: &[Dim], order: AxisOrder) -> Self {
        Self {
            id,
            dtype,
            shape: shape.into(),
            stored_shape: scatter_by_order(shape, &order),
            order,
        }
    }

    /// A view of the value `id`, which has `shape`.
    pub fn contiguous(id: ValueId, dtype: DType, shape: &[Dim]) -> Self {
        Self::new(id, dtype, shape, create_identity_order(shape.len()))
    }

    pub fn permute(&self, axes: &[usize]) -> Self {
        Self {
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            order: axes.iter().map(|&axis| self.order[axis]).collect(),
            ..self.clone()
        }
    }

    pub fn swap_axes(&self, first: usize, second: usize) -> Self {
        let mut axes = create_identity_order(self.shape.len());
        axes.swap(first, second);
        self.permute(&axes)
    }

    pub fn reshape(&self, builder: &GraphBuilder, shape: &[Dim]) -> Self {
        if shape == self.shape {
            return self.clone();
        }
        let base = match self.requires_transpose(&create_identity_order(self.shape.len())) {
            true => Self::contiguous(self.materialize(builder), self.dtype, &self.shape),
            false => self.clone(),
        };
        Self {
            shape: shape.into(),
            order: create_identity_order(shape.len()),
            ..base
        }
    }

    /// Whether converting to `order` permutes axes longer than 1.
    fn requires_transpose(&self, order: &[usize]) -> bool {
        let axes = scatter_by_order(&create_identity_order(order.len()), order).into_iter();
        let nontrivial_axes = axes.filter(|&axis| self.shape[axis] != Dim::ONE);
        !nontrivial_axes.map(|axis| self.order[axis]).is_sorted()
    }

    /// A value with this view's logical shape.
    pub fn materialize(&self, builder: &GraphBuilder) -> ValueId {
        self.materialize_in_order(builder, &create_identity_order(self.shape.len()))
    }

    /// A value that stores this view in `order`.
    pub fn materialize_in_order(&self, builder: &GraphBuilder, order: &[usize]) -> ValueId {
        let target_shape = scatter_by_order(&self.shape, order);
        if !self.requires_transpose(order) {
            return self.add_reshape(builder, &target_shape);
        }
        let id = self.add_reshape(builder, &scatter_by_order(&self.shape, &self.order));
        let axes = scatter_by_order(&self.order, order);
        match builder
            .get_constant_dims(id)
            .and(to_constant_dims(&target_shape))
        {
            Some(dims) => builder.transpose_constant(id, axes, dims),
            None => builder.add_node("Transpose", &[id], &[("perm", axes[..].into())]),
        }
    }

    fn add_reshape(&self, builder: &GraphBuilder, shape: &[Dim]) -> ValueId {
        if shape == self.stored_shape {
            return self.id;
        }
        if let Some(dims) = builder
            .get_constant_dims(self.id)
            .and(to_constant_dims(shape))
        {
            return builder.reshape_constant(self.id, &dims);
        }
        // Letting the runtime infer a dynamic dimension (-1) usually makes the shape a constant.
        let mut dims = shape.to_vec();
        if let Some(dynamic_dim) = dims.iter_mut().find(|dim| !dim.is_constant()) {
            *dynamic_dim = Dim::constant(-1);
        }
        builder.add_op("Reshape", &[self.id, builder.add_dim_vector(&dims)])
    }
}
