//! RDMA reads into memory that is no region's, for a rendezvous.

use std::fmt;

use ucs::{Result, ViewMut};

use super::{Endpoint, Operations, Token};
#[cfg(feature = "verbs")]
use crate::transport::AnyDriver;
use crate::{Access, RemoteKey};

/// A device's right to write the destination of [`read_in_place`](crate::raw::RawOperations::read_in_place).
///
/// Dropping it ends that right at once. If the read has not finished, the endpoint fails.
pub struct Reading {
    len: usize,
    #[cfg(feature = "verbs")]
    _memory: crate::transport::verbs::Memory,
}

impl Reading {
    /// How many leading bytes of the destination are being read.
    pub fn bytes(&self) -> usize {
        self.len
    }
}

impl fmt::Debug for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reading({} bytes)", self.len)
    }
}

impl Operations {
    /// Registers as much of `to` as one request can fill, and starts an RDMA read into it, whose end comes with
    /// the token. It may overtake operations that went by message. Gives `None`, having done nothing, unless
    /// [`Attributes::read`](crate::Attributes::read) is set and devices reach both sides.
    ///
    /// # Safety
    /// Until the result is dropped, the bytes must stay writable and no reference may cover them.
    #[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
    pub(crate) unsafe fn read_in_place(
        &mut self,
        endpoint: Endpoint,
        to: ViewMut<'_>,
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Result<Option<Reading>> {
        key.check_owner(self.core.admit(endpoint)?.domain)?;
        key.check(offset, to.len(), Access::READ)?;
        #[cfg(feature = "verbs")]
        if let AnyDriver::Verbs(verbs) = &mut self.core.driver
            && let Some(from) = verbs.remote(endpoint.link, key, offset, None).filter(|_| !to.is_empty())
        {
            let to = to.part(0, verbs.longest_message());
            let len = to.len();
            // SAFETY: the caller's promise, which lasts as long as the registration.
            let memory = unsafe { verbs.read_in_place(endpoint.link, to, from, token) }?;
            return Ok(memory.map(|_memory| Reading { len, _memory }));
        }
        Ok(None)
    }

    /// Blocks until the device has finished the endpoint's reads in place, so that a [`Reading`] can be dropped
    /// without harm. The read that has `abandoned` as its token is not reported.
    ///
    /// It needs nothing of the peer's process. If its host has gone, it takes some seconds.
    #[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
    pub(crate) fn await_reads(&mut self, endpoint: Endpoint, abandoned: Token) {
        #[cfg(feature = "verbs")]
        if let (true, AnyDriver::Verbs(verbs)) = (self.core.find(endpoint).is_ok(), &mut self.core.driver) {
            verbs.await_reads(endpoint.link, abandoned);
        }
    }
}
