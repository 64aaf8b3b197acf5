//! The crate's error, and what Burn's panics mean for a recording.

use std::any::Any;
use std::cell::Cell;
use std::sync::Once;
use std::{fmt, panic};

/// Why a recording failed, and what to do about it.
pub struct Error(String);

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Parts of the messages of Burn's panics, each with the way out.
const ADVICE: [(&[&str], &str); 5] = [
    (
        &["no concrete value", "from a capture device"],
        "A recording has no data, so nothing may read a tensor, as `into_data`, `into_scalar`, \
         `nonzero`, `mask_select` and `one_hot` do, and the checks in `CTCLoss` and \
         `PoissonNllLoss`. Use `mask_where`, `equal`, `scatter` or `module::ctc_loss`, or return \
         the tensor and decide outside",
    ),
    (
        &["autodiff"],
        "Burn cannot capture its own autodiff. Use `io.gradients` in place of `backward`",
    ),
    (
        &["not implemented"],
        "Burn cannot capture `quantize`. Quantise the model's weights before recording it, and use \
         `fusion_mlir::fake_quantize` for other tensors",
    ),
    (
        &[
            "same backend",
            "same device",
            "different backend",
            "wrong backend",
        ],
        "Every tensor must be on the capture device. Use the model that the closure is given, and \
         move other tensors with `.to_device(io.device())`",
    ),
    (
        &["DTypeMismatch"],
        "An operation's tensors must have one dtype. Use `cast`, or `io.input_as`",
    ),
];

/// Calls `function`, and keeps its panics from being printed.
pub(crate) fn quietly<T>(function: impl FnOnce() -> T) -> T {
    thread_local!(static IS_QUIET: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_QUIET.get() {
                report(info);
            }
        }));
    });
    let was_quiet = IS_QUIET.replace(true);
    let result = function();
    IS_QUIET.set(was_quiet);
    result
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let message = match payload.downcast_ref::<String>() {
            Some(text) => text.as_str(),
            None => payload.downcast_ref::<&str>().unwrap_or(&"no message"),
        };
        let error = Self(format!("the model panicked: {}", message.trim()));
        let known = ADVICE
            .iter()
            .find(|(parts, _)| parts.iter().any(|part| message.contains(part)));
        match known {
            Some((_, advice)) => error.with_advice(advice),
            None => error,
        }
    }

    pub(crate) fn with_advice(self, advice: &str) -> Self {
        Self(format!("{}\n{advice}.", self.0))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// The message, since this is what `unwrap` and a failed `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl std::error::Error for Error {}
