//! Runs the closure once on Burn's capture device.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::ir::{
    BaseOperationIr, GraphIr, InitOperationIr, IrVisitorMut, OperationIr, TensorId, TensorIr,
};
use burn::module::Module;
use burn::tensor::{CapturedGraph, Device, TensorData};

use crate::sizes::{self, Sizes};
use crate::{Error, Io, Result, error, linear};

/// One run. Its tensors are numbered from 0, so that runs can be compared.
pub(crate) struct Sample {
    pub sizes: Sizes,
    pub graph: GraphIr,
    pub values: BTreeMap<TensorId, TensorData>,
    pub names: BTreeMap<TensorId, String>,
}

pub(crate) fn run<M: Module>(
    model: &M,
    sizes: Sizes,
    forward: &mut impl FnMut(M, &mut Io) -> Result<()>,
) -> Result<Sample> {
    let place = sizes::describe(&sizes);
    catch_unwind(AssertUnwindSafe(|| capture(model, sizes, forward)))
        .unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
        .map_err(|error| match place.is_empty() {
            true => error,
            false => Error::new(format!("at {place}: {error}")),
        })
}

fn capture<M: Module>(
    model: &M,
    sizes: Sizes,
    forward: &mut impl FnMut(M, &mut Io) -> Result<()>,
) -> Result<Sample> {
    let device = Device::capture();
    let mut io = Io::new(device.clone(), sizes);
    let mut outcome = Ok(());
    let captured = device.capture_scope(|scope| {
        outcome = adopt_dtypes(device.clone(), model).and_then(|()| {
            let copy = io.upload(model);
            forward(copy, &mut io)
        });
        // Burn refuses outputs that are fine for us, such as a weight, so `Io` keeps the boundary.
        scope.complete([], [])
    });
    outcome?;
    io.check_complete()?;
    let mut captured = captured.map_err(|error| Error::new(format!("Burn's capture: {error}")))?;
    drop_unused_weights(&mut captured, &mut io);
    Ok(numbered(captured, io))
}

/// Integers must wrap, and floats round, as they do on the model's own device.
fn adopt_dtypes(mut device: Device, model: &impl Module) -> Result<()> {
    // Without weights, that is the default device, unless no back end is built.
    let default = || error::quietly(|| catch_unwind(Device::default).ok());
    let Some(home) = model.devices().into_iter().next().or_else(default) else {
        return Ok(());
    };
    let settings = home.settings();
    let configured = device.configure((settings.float_dtype, settings.int_dtype));
    configured.map_err(|error| Error::new(format!("Burn's capture: {error}")))
}

fn drop_unused_weights(captured: &mut CapturedGraph, io: &mut Io) {
    let operations = &mut captured.graph.operations;
    let operands = operations.iter().flat_map(OperationIr::inputs);
    let mut used: HashSet<TensorId> = operands.map(|tensor| tensor.id).collect();
    used.extend(io.inputs.iter().chain(&io.outputs));
    operations.retain(|each| !matches!(each, OperationIr::Init(x) if !used.contains(&x.out.id)));
    captured.values.retain(|id, _| used.contains(id));
    io.names.retain(|id, _| used.contains(id));
}

fn numbered(captured: CapturedGraph, io: Io) -> Sample {
    let mut numbers = Numbers::default();
    let mut operations = linear::restored(&captured.graph.operations, &io.outputs);
    for operation in &mut operations {
        // An input is made by `Tensor::empty`, so that no example can be read as if it were data.
        if let OperationIr::BaseFloat(BaseOperationIr::Empty(made))
        | OperationIr::BaseInt(BaseOperationIr::Empty(made))
        | OperationIr::BaseBool(BaseOperationIr::Empty(made)) = operation
            && io.inputs.contains(&made.out.id)
        {
            let out = made.out.clone();
            *operation = OperationIr::Init(InitOperationIr { out });
        }
        operation.visit_mut(&mut numbers);
    }
    let graph = GraphIr {
        operations,
        inputs: io.inputs.iter().map(|&id| numbers.of(id)).collect(),
        outputs: io.outputs.iter().map(|&id| numbers.of(id)).collect(),
    };
    let (values, names) = (captured.values.into_iter(), io.names.into_iter());
    Sample {
        sizes: io.sizes,
        graph,
        values: values.map(|(id, data)| (numbers.of(id), data)).collect(),
        names: names.map(|(id, name)| (numbers.of(id), name)).collect(),
    }
}

#[derive(Default)]
struct Numbers(HashMap<TensorId, TensorId>);

impl Numbers {
    fn of(&mut self, id: TensorId) -> TensorId {
        let next = TensorId::new(self.0.len() as u64);
        *self.0.entry(id).or_insert(next)
    }
}

impl IrVisitorMut for Numbers {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        tensor.id = self.of(tensor.id);
    }
}
