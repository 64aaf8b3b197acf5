//! Walks a module's parameters, with their paths.

use std::collections::HashMap;

use burn::backend::DispatchTensor;
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Int, Tensor};

/// What to put in place of each parameter. By default, only floats change.
pub(crate) trait Replace {
    fn float<const D: usize>(&mut self, path: &str, tensor: Tensor<D>) -> Tensor<D>;

    fn other<const D: usize, K: Basic>(&mut self, _: &str, tensor: Tensor<D, K>) -> Tensor<D, K> {
        tensor
    }
}

/// A copy of `module` with its parameters replaced. Tied parameters stay tied.
pub(crate) fn replaced<M: Module>(module: &M, replace: &mut impl Replace) -> M {
    // A plain clone shares its running statistics, which mapping would change in `module` too.
    module.valid().map(&mut Walk {
        replace,
        path: Vec::new(),
        done: HashMap::new(),
    })
}

struct Walk<'a, R> {
    replace: &'a mut R,
    path: Vec<String>,
    done: HashMap<ParamId, DispatchTensor>,
}

impl<R: Replace> ModuleMapper for Walk<'_, R> {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.path.push(name.to_string());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (entry, path) = (self.done.entry(param.id), self.path.join("."));
        param.map(|tensor| {
            let new = entry.or_insert_with(|| self.replace.float(&path, tensor).into_dispatch());
            Tensor::from_dispatch(new.clone())
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.map(|tensor| self.replace.other(&self.path.join("."), tensor))
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        param.map(|tensor| self.replace.other(&self.path.join("."), tensor))
    }
}

/// Whether a layer, such as dropout or batch normalisation, would act otherwise under autodiff.
pub(crate) fn is_training(module: &impl Module) -> bool {
    struct AnyEnabled(bool);

    impl ModuleVisitor for AnyEnabled {
        fn visit_flag(&mut self, flag: &Param<Flag>) {
            self.0 |= flag.is_enabled();
        }
    }

    let mut found = AnyEnabled(false);
    module.visit(&mut found);
    found.0
}
