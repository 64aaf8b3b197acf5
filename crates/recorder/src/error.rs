//! The crate's error, and what Burn's panics mean for a recording.

use std::any::Any;
use std::fmt;

/// Why a recording failed, and what to do about it.
pub struct Error(String);

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Parts of the messages of Burn's panics, each with the way out.
const ADVICE: [(&[&str], &str); 4] = [
    (
        &["no concrete value", "from a capture device"],
        "A recording has no data, so nothing may read a tensor, as `into_data`, `into_scalar`, \
         `nonzero` and `one_hot` do. Use `mask_where`, `equal` or `scatter`, or return the tensor \
         and decide outside",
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
        &["same backend", "same device", "different backend"],
        "Every tensor must be on the capture device. Use the model that the closure is given, and \
         move other tensors with `.to_device(io.device())`",
    ),
];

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
