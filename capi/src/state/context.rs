//! `ucp_context_h`.

use super::request::ClientArea;
use crate::abi::*;
use crate::convert::name;

pub(crate) struct Context {
    engine: ucp::Context,
    features: u64,
    api_minor: u32,
    client_area: ClientArea,
    name: Option<Name>,
}

impl Context {
    pub(crate) fn new(
        engine: ucp::Context,
        features: u64,
        api_minor: u32,
        client_area: ClientArea,
        name: Option<Name>,
    ) -> Self {
        Self { engine, features, api_minor, client_area, name }
    }

    pub(crate) fn engine(&self) -> &ucp::Context {
        &self.engine
    }

    /// Whether the client asked for any of these `UCP_FEATURE_` bits.
    pub(crate) fn has(&self, features: u64) -> bool {
        self.features & features != 0
    }

    /// The minor version of the headers that the client was compiled with.
    pub(crate) fn api_minor(&self) -> u32 {
        self.api_minor
    }

    pub(crate) fn client_area(&self) -> ClientArea {
        self.client_area
    }

    pub(crate) fn name(&self) -> Name {
        self.name.unwrap_or_else(|| name(&format!("rucx {self:p}")))
    }
}
