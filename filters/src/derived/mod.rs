//! Derived labels: where their values come from, how they are shown, and how they are kept out of
//! what is stored.

mod overlay;
mod sources;
mod templates;
mod value;
mod writes;

pub use overlay::Overlay;
pub(crate) use sources::{BuiltIn, NamespaceLabel, ObjectLabel, is_never_scalar};
pub use templates::{PodTemplate, TemplateLabel};
pub(crate) use value::is_negative;
pub use value::label_value;
pub use writes::{DerivedKeys, Labels};
