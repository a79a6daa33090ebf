//! What the async thread tells the driver.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::{Error, Result};

use super::bond::Handle;
use super::handshake::Caller;
use crate::Token;
use crate::transport::links::LinkName;

pub(super) enum AsyncEvent {
    Accepted(Caller),
    /// A caller has opened a bond.
    Bonded {
        bond: Handle,
        peer: u64,
        domain: u64,
        introduction: Vec<u8>,
    },
    /// The bond with this number has something new.
    Changed(u32),
    Connected(LinkName, Arc<OwnedFd>),
    Failed(LinkName, Error),
    /// It has written all that a link held.
    Written(LinkName),
    /// It has written the last bytes of a closed link, whose sends these are, or has given up.
    Lingered(Vec<Token>, Result<()>),
    /// Something arrived while it kept watch.
    Readable,
    /// It is time to ask which bytes have been acknowledged.
    CheckDeliveries,
}
