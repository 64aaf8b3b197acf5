//! Inputs and outputs for a model, from the recorder or as data on Flex.

use std::collections::BTreeMap;

use burn::backend::DispatchTensor;
use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::kind::Basic;
use fusion_mlir::{Io, Result};

/// The methods are those of [`Io`].
pub enum Port<'a> {
    Recorder(&'a mut Io),
    Flex(&'a mut Flex),
}

pub struct Flex {
    data: BTreeMap<String, TensorData>,
    /// Inputs are made once, and outputs are read later, so that neither is timed.
    inputs: BTreeMap<String, DispatchTensor>,
    outputs: BTreeMap<String, Box<dyn Fn() -> TensorData>>,
}

impl Flex {
    pub fn new(data: BTreeMap<String, TensorData>) -> Self {
        let (inputs, outputs) = Default::default();
        Self {
            data,
            inputs,
            outputs,
        }
    }

    pub fn results(&self) -> BTreeMap<&String, TensorData> {
        let outputs = self.outputs.iter();
        outputs.map(|(name, read)| (name, read())).collect()
    }

    fn input<const D: usize, K: Basic>(&mut self, name: &str) -> Tensor<D, K> {
        let tensor = self.inputs.entry(name.to_string()).or_insert_with(|| {
            Tensor::<D, K>::from_data(self.data[name].clone(), &Device::flex()).into_dispatch()
        });
        Tensor::from_dispatch(tensor.clone())
    }
}

impl Port<'_> {
    pub fn input<const D: usize, K: Basic>(
        &mut self,
        name: &str,
        shape: &str,
    ) -> Result<Tensor<D, K>> {
        match self {
            Self::Recorder(io) => io.input(name, shape),
            Self::Flex(flex) => Ok(flex.input(name)),
        }
    }

    pub fn output<const D: usize, K: Basic + 'static>(
        &mut self,
        name: &str,
        tensor: Tensor<D, K>,
    ) -> Result<()> {
        match self {
            Self::Recorder(io) => io.output(name, tensor),
            Self::Flex(flex) => {
                let read = Box::new(move || tensor.to_data());
                flex.outputs.insert(name.to_string(), read);
                Ok(())
            }
        }
    }

    /// Lets a tensor that is no parameter meet those that are.
    pub fn tracked<const D: usize, K: burn::tensor::kind::Autodiff>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Tensor<D, K> {
        match self {
            Self::Recorder(_) => tensor,
            Self::Flex(_) => tensor.autodiff(),
        }
    }

    pub fn parameters<M: Module>(&mut self, module: &M) -> Result<M> {
        match self {
            Self::Recorder(io) => io.parameters(module),
            Self::Flex(flex) => Ok(mapped(module, Action::Input(flex))),
        }
    }

    pub fn gradients<const D: usize, M: Module>(
        &mut self,
        loss: &Tensor<D>,
        module: &M,
    ) -> Result<M> {
        match self {
            Self::Recorder(io) => io.gradients(loss, module),
            Self::Flex(_) => Ok(mapped(module, Action::Gradient(loss.backward()))),
        }
    }

    pub fn outputs<M: Module>(&mut self, prefix: &str, module: &M) -> Result<()> {
        match self {
            Self::Recorder(io) => io.outputs(prefix, module),
            Self::Flex(flex) => {
                mapped(module, Action::Output(flex, prefix));
                Ok(())
            }
        }
    }
}

enum Action<'a> {
    Input(&'a mut Flex),
    Gradient(burn::tensor::Gradients),
    Output(&'a mut Flex, &'a str),
}

struct Mapper<'a> {
    action: Action<'a>,
    path: Vec<String>,
}

fn mapped<M: Module>(module: &M, action: Action) -> M {
    let path = Vec::new();
    module.clone().map(&mut Mapper { action, path })
}

impl ModuleMapper for Mapper<'_> {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.path.push(name.to_string());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let path = self.path.join(".");
        param.map(|tensor| match &mut self.action {
            Action::Input(flex) => flex.input(&path).autodiff().require_grad(),
            Action::Gradient(all) => tensor.grad(all).expect("the loss uses every parameter"),
            Action::Output(flex, prefix) => {
                let copy = tensor.clone();
                let read = Box::new(move || copy.to_data());
                flex.outputs.insert(format!("{prefix}.{path}"), read);
                tensor
            }
        })
    }
}
