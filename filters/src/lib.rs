//! The rules of kubeveil, as decisions on values.
