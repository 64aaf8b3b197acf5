//! Operations that Burn's capture device does not record by itself.

use burn::backend::ir::{
    BaseOperationIr, CustomOpIr, DequantizeOpIr, FloatOperationIr, InitOperationIr, OperationIr,
    QuantizationParametersIr, QuantizeOpIr, ShapeOpIr, TensorIr, TensorStatus,
};
use burn::backend::tensor::FloatTensor;
use burn::backend::{BackendTensor, Capture, DispatchTensor, DispatchTensorKind};
use burn::tensor::quantization::{Calibration, QuantScheme, compute_q_params, compute_range};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_router::RouterClient;

/// A tensor of any kind on the capture device.
pub(crate) type Handle = FloatTensor<Capture>;

/// `tensor.detach()`, in a form that [`Io::gradients`](crate::Io::gradients) can see.
///
/// Burn's own `detach` leaves no trace in a recording. On any other device, this is just that.
pub fn detach<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    match handle(tensor.clone().into_dispatch()) {
        Some(source) => {
            let results = custom("fusion_mlir::detach", &[], &[source]);
            Tensor::from_primitive::<Capture>(results[0].clone())
        }
        None => tensor.detach(),
    }
}

/// Quantises `tensor` by its own range and dequantises it, on the capture device or any other.
pub fn fake_quantize<const D: usize>(tensor: Tensor<D>, scheme: &QuantScheme) -> Tensor<D> {
    let range = compute_range(scheme, &tensor, &Calibration::MinMax);
    let parameters = compute_q_params(scheme, range);
    let (Some(source), Some(scales)) = (
        handle(tensor.clone().into_dispatch()),
        handle(parameters.scales.clone().into_dispatch()),
    ) else {
        return tensor.quantize(scheme, parameters).dequantize();
    };
    let global = parameters.global.and_then(|x| handle(x.into_dispatch()));
    let operation = QuantizeOpIr {
        tensor: operand(&source),
        qparams: QuantizationParametersIr {
            scales: operand(&scales),
            global: global.as_ref().map(operand),
        },
        scheme: *scheme,
        out: result_like(&source, DType::QFloat(*scheme)),
    };
    let operation = OperationIr::Float(tensor.dtype(), FloatOperationIr::Quantize(operation));
    dequantize(&source.client.register(operation)[0], tensor.dtype())
}

/// Records quantised data as it is, and gives its dequantised value.
pub(crate) fn quantized<const D: usize>(data: TensorData, device: &Device) -> Tensor<D> {
    // Only a tensor leads to the device's client.
    let any = Tensor::<1>::empty([1], device);
    let dtype = any.dtype();
    let any = handle(any.into_dispatch()).expect("the device is a capture device");
    let stored = any.client.register_tensor_data(data);
    let out = TensorIr {
        status: TensorStatus::NotInit,
        ..operand(&stored)
    };
    any.client
        .register_op(OperationIr::Init(InitOperationIr { out }));
    dequantize(&stored, dtype)
}

fn dequantize<const D: usize>(source: &Handle, dtype: DType) -> Tensor<D> {
    let (input, out) = (operand(source), result_like(source, dtype));
    let operation = FloatOperationIr::Dequantize(DequantizeOpIr { input, out });
    let results = source.client.register(OperationIr::Float(dtype, operation));
    Tensor::from_primitive::<Capture>(results[0].clone())
}

/// Records a custom operation on `leading` and `others`, with a result like each of `others`.
pub(crate) fn custom(name: &'static str, leading: &[Handle], others: &[Handle]) -> Vec<Handle> {
    let inputs: Vec<_> = leading.iter().chain(others).map(operand).collect();
    let like = |x| result_like(x, operand(x).dtype);
    let outputs: Vec<_> = others.iter().map(like).collect();
    let operation = OperationIr::Custom(CustomOpIr::new(name, &inputs, &outputs));
    others[0].client.register(operation)
}

/// The same tensor under a new id.
pub(crate) fn alias(source: &Handle) -> Handle {
    let input = operand(source);
    let (dtype, out) = (input.dtype, result_like(source, input.dtype));
    let reshape = BaseOperationIr::Reshape(ShapeOpIr { input, out });
    let operation = match dtype {
        _ if dtype.is_float() => OperationIr::BaseFloat(reshape),
        _ if dtype.is_bool() => OperationIr::BaseBool(reshape),
        _ => OperationIr::BaseInt(reshape),
    };
    source.client.register(operation).remove(0)
}

pub(crate) fn handle(tensor: DispatchTensor) -> Option<Handle> {
    match tensor.kind {
        DispatchTensorKind::Capture(
            BackendTensor::Float(x) | BackendTensor::Int(x) | BackendTensor::Bool(x),
        ) => Some(x),
        _ => None,
    }
}

fn operand(tensor: &Handle) -> TensorIr {
    tensor.clone().into_ir()
}

fn result_like(tensor: &Handle, dtype: DType) -> TensorIr {
    let id = tensor.client.create_empty_handle();
    TensorIr::uninit(id, operand(tensor).shape, dtype)
}
