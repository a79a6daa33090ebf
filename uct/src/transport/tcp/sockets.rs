//! What only a transport with socket addresses can do.

use std::net::SocketAddr;

use ucs::Result;

use super::destination::Destination;
use super::listener::ConnectionRequest;

/// Links to and from a [`Listener`](crate::Listener).
pub(crate) trait Sockets {
    /// Starts a link to a listener.
    fn connect_to(&mut self, listener: Destination, introduction: &[u8]) -> Result<u32>;

    /// Takes up a listener's caller, and gives its link and domain.
    fn accept(&mut self, request: ConnectionRequest) -> (u32, u64);

    /// Our address and the peer's, once the link's handshake has finished.
    fn socket_addresses(&mut self, link: u32) -> Option<(SocketAddr, SocketAddr)>;
}
