//! Lists the operations of the Burn that this is built with, by asking serde.

use burn::backend::ir;
use serde::de::value::Error;
use serde::de::{Deserialize, Deserializer, Error as _, Visitor};

/// Prints a line for each enum: its name, and those of its variants.
pub fn print() -> crate::Outcome {
    for line in [
        describe::<ir::OperationIr>(),
        describe::<ir::BaseOperationIr>(),
        describe::<ir::NumericOperationIr>(),
        describe::<ir::BoolOperationIr>(),
        describe::<ir::IntOperationIr>(),
        describe::<ir::FloatOperationIr>(),
        describe::<ir::ModuleOperationIr>(),
        describe::<ir::ActivationOperationIr>(),
        describe::<ir::DistributedOperationIr>(),
    ] {
        println!("{}", line.ok_or("an enum did not name its variants")?);
    }
    Ok(())
}

fn describe<'de, T: Deserialize<'de>>() -> Option<String> {
    T::deserialize(Inquiry).err().map(|names| names.to_string())
}

/// Fails at once, with the names that it is offered as the message.
struct Inquiry;

impl<'de> Deserializer<'de> for Inquiry {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        unreachable!("only enums are asked")
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        _: V,
    ) -> Result<V::Value, Error> {
        Err(Error::custom(format!("{name} {}", variants.join(" "))))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}
