//! Puts matrix products and linear layers together again.
//!
//! Burn spells each of them out in one of two ways, and chooses between those by the sizes. As one
//! operation, it is the same in every run.

use burn::backend::ir::{
    BaseOperationIr, FloatOperationIr, LinearOpIr, MatmulOpIr, ModuleOperationIr,
    NumericOperationIr, OperationIr, ShapeOpIr, SwapDimsOpIr, TensorId, TensorIr, TensorStatus,
};

pub(crate) fn restored(operations: &[OperationIr], outputs: &[TensorId]) -> Vec<OperationIr> {
    let products = rewritten(operations, outputs, |start| start.swapped_rows());
    rewritten(&products, outputs, |start| {
        let (linear, end) = start.broadcast_weight().or_else(|| start.merged_rows())?;
        Some((OperationIr::Module(ModuleOperationIr::Linear(linear)), end))
    })
}

fn rewritten(
    operations: &[OperationIr],
    outputs: &[TensorId],
    rule: impl Fn(Reader) -> Option<(OperationIr, Reader)>,
) -> Vec<OperationIr> {
    let mut result = Vec::new();
    let mut rest = operations;
    while let Some((first, after)) = rest.split_first() {
        match rule(Reader { rest, outputs }) {
            Some((operation, end)) => {
                result.push(operation);
                rest = end.rest;
            }
            None => {
                result.push(first.clone());
                rest = after;
            }
        }
    }
    result
}

/// A position among the operations. Each method gives what it matches, and the position after it.
#[derive(Clone, Copy)]
struct Reader<'a> {
    rest: &'a [OperationIr],
    outputs: &'a [TensorId],
}

impl<'a> Reader<'a> {
    /// A batch of single rows times one matrix, with the batch swapped into the rows and back.
    fn swapped_rows(self) -> Option<(OperationIr, Self)> {
        let (x, next) = self.swap()?;
        let (rows, matrix, product, next) = next.matmul()?;
        let (back, next) = next.swap()?;
        let batch = x.input.shape.len().checked_sub(3)?;
        let fits = [x, back].map(|swap| (swap.dim1, swap.dim2)) == [(batch, batch + 1); 2]
            && x.input.shape[batch + 1] == 1
            && matrix.shape.get(batch) == Some(&1)
            && self.is_only_use(&x.out, rows)
            && self.is_only_use(product, &back.input);
        let (lhs, rhs, out) = (x.input.clone(), matrix.clone(), back.out.clone());
        let whole = FloatOperationIr::Matmul(MatmulOpIr { lhs, rhs, out });
        fits.then_some((OperationIr::Float(product.dtype, whole), next))
    }

    /// `x @ weight.unsqueeze() + bias`
    fn broadcast_weight(self) -> Option<(LinearOpIr, Self)> {
        let (weight, next) = self.reshape()?;
        let (x, matrices, product, next) = next.matmul()?;
        let fits = weight.input.shape.len() == 2
            && x.shape.len() > 2
            && is_unsqueeze(weight)
            && self.is_only_use(&weight.out, matrices);
        fits.then(|| next.with_bias(layer(x, &weight.input, product)))
    }

    /// `(x.reshape([rows, depth]) @ weight + bias).reshape(..)`, or with the bias added last.
    fn merged_rows(self) -> Option<(LinearOpIr, Self)> {
        let (x, next) = self.reshape()?;
        let (rows, weight, product, next) = next.matmul()?;
        let (mut linear, next) = next.with_bias(layer(&x.input, weight, product));
        let (split, next) = next.reshape()?;
        let (depth, leading) = x.input.shape.split_last()?;
        let fits = leading.len() > 1
            && weight.shape.len() == 2
            && weight.shape[0] == *depth
            && split.out.shape.split_last() == Some((&weight.shape[1], leading))
            && self.is_only_use(&x.out, rows)
            && self.is_only_use(&linear.out, &split.input);
        linear.out = split.out.clone();
        fits.then(|| next.with_bias(linear))
    }

    fn with_bias(self, mut linear: LinearOpIr) -> (LinearOpIr, Self) {
        if let Some((bias, next)) = self.reshape()
            && let Some((OperationIr::NumericFloat(_, NumericOperationIr::Add(sum)), next)) =
                next.operation()
            && linear.bias.is_none()
            && linear.weight.shape.get(1..) == Some(&bias.input.shape[..])
            && bias.input.dtype == linear.out.dtype
            && is_unsqueeze(bias)
            && self.is_only_use(&linear.out, &sum.lhs)
            && self.is_only_use(&bias.out, &sum.rhs)
        {
            (linear.bias, linear.out) = (Some(bias.input.clone()), sum.out.clone());
            return (linear, next);
        }
        (linear, self)
    }

    fn operation(self) -> Option<(&'a OperationIr, Self)> {
        let (first, rest) = self.rest.split_first()?;
        Some((first, Self { rest, ..self }))
    }

    fn reshape(self) -> Option<(&'a ShapeOpIr, Self)> {
        match self.operation()? {
            (OperationIr::BaseFloat(BaseOperationIr::Reshape(found)), next) => Some((found, next)),
            _ => None,
        }
    }

    fn swap(self) -> Option<(&'a SwapDimsOpIr, Self)> {
        match self.operation()? {
            (OperationIr::BaseFloat(BaseOperationIr::SwapDims(found)), next) => Some((found, next)),
            _ => None,
        }
    }

    fn matmul(self) -> Option<(&'a TensorIr, &'a TensorIr, &'a TensorIr, Self)> {
        match self.operation()? {
            (OperationIr::Float(_, FloatOperationIr::Matmul(found)), next)
                if found.lhs.dtype == found.rhs.dtype && found.lhs.id != found.rhs.id =>
            {
                Some((&found.lhs, &found.rhs, &found.out, next))
            }
            _ => None,
        }
    }

    fn is_only_use(self, made: &TensorIr, read: &TensorIr) -> bool {
        made.id == read.id
            && read.status == TensorStatus::ReadWrite
            && !self.outputs.contains(&made.id)
    }
}

fn layer(x: &TensorIr, weight: &TensorIr, out: &TensorIr) -> LinearOpIr {
    LinearOpIr {
        x: x.clone(),
        weight: weight.clone(),
        bias: None,
        out: out.clone(),
    }
}

fn is_unsqueeze(reshape: &ShapeOpIr) -> bool {
    let leading = reshape.out.shape.strip_suffix(&reshape.input.shape[..]);
    leading.is_some_and(|sizes| sizes.iter().all(|&size| size == 1))
}
