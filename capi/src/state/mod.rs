//! The parts behind C's handles. A part that belongs to a worker holds it only as C's opaque handle.

pub(crate) mod callback;
pub(crate) mod context;
pub(crate) mod datatype;
pub(crate) mod endpoints;
pub(crate) mod generic;
pub(crate) mod gpu;
pub(crate) mod key;
pub(crate) mod listeners;
pub(crate) mod messages;
pub(crate) mod operations;
pub(crate) mod options;
#[deny(unsafe_code)]
pub(crate) mod polling;
pub(crate) mod region;
pub(crate) mod request;
#[deny(unsafe_code)]
pub(crate) mod staging;
