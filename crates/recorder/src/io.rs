//! The inputs and outputs of a recording.

use std::collections::{BTreeMap, BTreeSet};

use burn::backend::Capture;
use burn::backend::ir::TensorId;
use burn::module::Module;
use burn::tensor::kind::Basic;
use burn::tensor::quantization::QuantValue;
use burn::tensor::{DType, Device, Tensor, TensorCreationOptions};

use crate::operations::{self, Handle};
use crate::parameters::{self, Replace};
use crate::sizes::Sizes;
use crate::{Error, Result};

/// Declares the inputs and outputs of a recording.
pub struct Io {
    device: Device,
    is_training: bool,
    unused_sizes: BTreeSet<String>,
    pub(crate) sizes: Sizes,
    pub(crate) inputs: Vec<TensorId>,
    pub(crate) outputs: Vec<TensorId>,
    pub(crate) names: BTreeMap<TensorId, String>,
}

impl Io {
    /// The capture device, on which the closure must make its other tensors.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// An input, with a shape of numbers and free sizes such as `"batch, 3, 224, 224"`.
    ///
    /// A size may be a sum or product of those: `"past + length"`. The dtype is the default one of the
    /// model's device.
    pub fn input<const D: usize, K: Basic>(
        &mut self,
        name: &str,
        shape: &str,
    ) -> Result<Tensor<D, K>> {
        let shape = self.shape(name, shape)?;
        self.declare(name, shape, (&self.device).into())
    }

    /// [`input`](Self::input), with a dtype of its own.
    pub fn input_as<const D: usize, K: Basic>(
        &mut self,
        name: &str,
        shape: &str,
        dtype: DType,
    ) -> Result<Tensor<D, K>> {
        let shape = self.shape(name, shape)?;
        self.declare(name, shape, (&self.device, dtype).into())
    }

    /// Makes `tensor` an output.
    pub fn output<const D: usize, K: Basic>(
        &mut self,
        name: &str,
        tensor: Tensor<D, K>,
    ) -> Result<()> {
        let mut handle = self.handle(name, &tensor)?;
        if self.names.contains_key(&handle.id()) {
            handle = operations::alias(&handle);
        }
        self.claim(name, handle.id())?;
        self.outputs.push(handle.id());
        Ok(())
    }

    /// A copy of `module` whose float parameters are inputs, and so can change between calls.
    ///
    /// Each is named by its path in the model, such as `hidden.weight`.
    pub fn parameters<M: Module>(&mut self, module: &M) -> Result<M> {
        self.walk(module, Step::Input)
    }

    /// Makes each float parameter of `module` an output, named `prefix.path`.
    pub fn outputs<M: Module>(&mut self, prefix: &str, module: &M) -> Result<()> {
        self.walk(module, Step::Output(prefix)).map(drop)
    }

    /// A copy of `module` that holds, for each float parameter, the gradient of the sum of `loss`.
    ///
    /// Burn cannot capture `backward`, so the compiler differentiates the recording. It sees
    /// [`detach`](crate::detach), but not `Tensor::detach`.
    pub fn gradients<const D: usize, M: Module>(
        &mut self,
        loss: &Tensor<D>,
        module: &M,
    ) -> Result<M> {
        if self.is_training {
            return Err(Error::new(
                "the model has layers that act otherwise in training, such as dropout or batch \
                 normalisation, and Burn captures those as in inference. To differentiate that, \
                 record `&model.valid()`",
            ));
        }
        let mut variables = Vec::new();
        self.walk(module, Step::Collect(&mut variables))?;
        if variables.is_empty() {
            return Err(Error::new("the module has no parameters to differentiate"));
        }
        let loss = [self.handle("the loss", loss)?];
        let found = operations::custom("fusion_mlir::gradients", &loss, &variables);
        self.walk(module, Step::Assign(&mut found.into_iter()))
    }

    pub(crate) fn new(device: Device, sizes: Sizes) -> Self {
        Self {
            device,
            is_training: false,
            unused_sizes: sizes.keys().cloned().collect(),
            sizes,
            inputs: Vec::new(),
            outputs: Vec::new(),
            names: BTreeMap::new(),
        }
    }

    /// A copy of `model` on the capture device, whose weights are named by their paths.
    pub(crate) fn upload<M: Module>(&mut self, model: &M) -> M {
        self.is_training = parameters::is_training(model);
        // The second step moves the tensors that are no parameters.
        parameters::replaced(model, &mut Upload(self)).to_device(&self.device)
    }

    pub(crate) fn check_complete(&self) -> Result<()> {
        if self.outputs.is_empty() {
            return Err(Error::new("there is no output; call `io.output`"));
        }
        match self.unused_sizes.first() {
            Some(name) => Err(Error::new(format!(
                "no input has the free size `{name}`; make it the whole size of an axis, or leave \
                 it out"
            ))),
            None => Ok(()),
        }
    }

    fn shape<const D: usize>(&mut self, input: &str, text: &str) -> Result<[usize; D]> {
        let parts = text.split(',').map(|part| self.size(input, part.trim()));
        let shape = parts.collect::<Result<Vec<_>>>()?;
        shape.try_into().map_err(|_| {
            Error::new(format!(
                "`{input}` is used as a tensor of rank {D}, but its shape is \"{text}\""
            ))
        })
    }

    /// The value of a sum of products, such as `2 * length + 1`.
    fn size(&mut self, input: &str, text: &str) -> Result<usize> {
        self.unused_sizes.remove(text);
        let factor = |word: &str| word.parse().ok().or_else(|| self.sizes.get(word).copied());
        let product = |term: &str| {
            let mut words = term.split('*').map(str::trim);
            words.try_fold(1usize, |product, word| product.checked_mul(factor(word)?))
        };
        let mut terms = text.split('+');
        let sum = terms.try_fold(0usize, |sum, term| sum.checked_add(product(term)?));
        sum.ok_or_else(|| {
            Error::new(format!(
                "in the shape of `{input}`, `{text}` is neither a number nor a free size, nor a \
                 sum or product of those; write a shape as \"batch, 2 * length, 3\", and list free \
                 sizes in the call of `record`, as in &[(\"batch\", &[2, 16])]"
            ))
        })
    }

    fn declare<const D: usize, K: Basic>(
        &mut self,
        name: &str,
        shape: [usize; D],
        options: TensorCreationOptions,
    ) -> Result<Tensor<D, K>> {
        let tensor = Tensor::empty(shape, options);
        let id = self.handle(name, &tensor)?.id();
        self.claim(name, id)?;
        self.inputs.push(id);
        Ok(tensor)
    }

    /// Names an input or an output. A weight of that name gives it up.
    fn claim(&mut self, name: &str, id: TensorId) -> Result<()> {
        if name.is_empty() {
            return Err(Error::new("an input or output needs a name"));
        }
        if let Some((&owner, _)) = self.names.iter().find(|(_, taken)| *taken == name) {
            if self.inputs.contains(&owner) || self.outputs.contains(&owner) {
                return Err(Error::new(format!(
                    "`{name}` names two inputs or outputs; give each its own name"
                )));
            }
            self.names.remove(&owner);
        }
        self.names.insert(id, name.to_string());
        Ok(())
    }

    fn handle<const D: usize, K: Basic>(
        &self,
        name: &str,
        tensor: &Tensor<D, K>,
    ) -> Result<Handle> {
        let found = operations::handle(tensor.clone().into_dispatch());
        found
            .filter(|_| tensor.device() == self.device)
            .ok_or_else(|| {
                Error::new(format!(
                    "`{name}` is not on the capture device; compute it from `io.input`s and from \
                     the model that the closure is given"
                ))
            })
    }

    fn walk<M: Module>(&mut self, module: &M, step: Step) -> Result<M> {
        let mut visit = Visit {
            io: self,
            step,
            outcome: Ok(()),
        };
        let copy = parameters::replaced(module, &mut visit);
        visit.outcome.map(|()| copy)
    }
}

struct Upload<'a>(&'a mut Io);

impl Replace for Upload<'_> {
    fn float<const D: usize>(&mut self, path: &str, tensor: Tensor<D>) -> Tensor<D> {
        let DType::QFloat(scheme) = tensor.dtype() else {
            return self.other(path, tensor);
        };
        match scheme.value {
            // Back ends disagree on what the bytes of these mean.
            QuantValue::E4M3 | QuantValue::E5M2 | QuantValue::E2M1 => {
                self.other(path, tensor.dequantize())
            }
            _ => operations::quantized(tensor.into_data(), &self.0.device),
        }
    }

    fn other<const D: usize, K: Basic>(
        &mut self,
        path: &str,
        tensor: Tensor<D, K>,
    ) -> Tensor<D, K> {
        let moved = tensor.to_device(&self.0.device);
        if let Ok(handle) = self.0.handle(path, &moved)
            && !path.is_empty()
        {
            self.0.names.insert(handle.id(), path.to_string());
        }
        moved
    }
}

/// What to do with each float parameter of a module.
enum Step<'a> {
    Input,
    Output(&'a str),
    Collect(&'a mut Vec<Handle>),
    Assign(&'a mut dyn Iterator<Item = Handle>),
}

struct Visit<'a, 'b> {
    io: &'a mut Io,
    step: Step<'b>,
    outcome: Result<()>,
}

impl Visit<'_, '_> {
    fn apply<const D: usize>(&mut self, path: &str, tensor: &Tensor<D>) -> Result<Tensor<D>> {
        let io = &mut *self.io;
        let handle = io.handle(path, tensor)?;
        match &mut self.step {
            Step::Input => {
                // The path in the whole model, of which this module may be a part.
                let name = io.names.get(&handle.id()).map_or(path, String::as_str);
                let (name, options) = (name.to_string(), (&io.device, tensor.dtype()).into());
                return io.declare(&name, tensor.dims(), options);
            }
            Step::Output(prefix) => {
                let name = format!("{prefix}.{path}");
                io.output(name.trim_matches('.'), tensor.clone())?;
            }
            Step::Collect(handles) => handles.push(handle),
            Step::Assign(handles) => {
                let next = handles.next().expect("each parameter has a gradient");
                return Ok(Tensor::from_primitive::<Capture>(next));
            }
        }
        Ok(tensor.clone())
    }
}

impl Replace for Visit<'_, '_> {
    fn float<const D: usize>(&mut self, path: &str, tensor: Tensor<D>) -> Tensor<D> {
        self.apply(path, &tensor).unwrap_or_else(|error| {
            self.outcome = Err(error);
            tensor
        })
    }
}
