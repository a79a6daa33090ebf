//! Going on over the next transport when an RDMA device does not reach a peer.
//!
//! That may show only during the set-up, and what a device has been given cannot be taken back. So while another
//! transport could take over, the channel is `Trying`: it keeps a copy of each frame, and one-sided operations wait.

use ucs::{Error, ErrorKind, Result};
use uct::raw::RawOperations;

use super::path::{Interfaces, PathEvent};
use super::{Connections, dial};
use crate::Endpoint;
use crate::ids::ChannelId;
use crate::wire::Origin;

/// Replaces the path of a channel that is trying, if that has ended for want of a way to the peer. Tells whether it has.
fn replace_path(net: &mut Connections, interfaces: &mut Interfaces, id: ChannelId, error: &Error) -> bool {
    let (old, peer) = (net.channels[id].path(), net.channels[id].peer());
    let (Origin::Dialled(serial), Some(address), ErrorKind::Unreachable) =
        (net.channels[id].origin(), net.peers[peer].address().cloned(), error.kind())
    else {
        return false;
    };
    net.peers[peer].passed_over().push((interfaces[old.transport].attributes().transport, error.clone()));
    let Ok(path) = dial::dial_worker(net, interfaces, peer, &address, serial) else { return false };
    if net.channels[id].take_early().resend(&mut interfaces[path.transport], path.endpoint).is_err() {
        _ = interfaces[path.transport].abort(path.endpoint);
        return false;
    }
    net.unbind(id);
    _ = interfaces[old.transport].abort(old.endpoint);
    net.channels[id].set_path(path);
    true
}

/// Looks at the set-up of a channel that is trying, and tells whether it is up now, on its path or on another. The
/// channel stays scheduled until then, and its transport wakes a sleeper when the set-up is over.
#[cold]
pub fn review(net: &mut Connections, interfaces: &mut Interfaces, id: ChannelId) -> bool {
    let path = net.channels[id].path();
    let interface: &mut uct::Operations = &mut interfaces[path.transport];
    match interface.status(path.endpoint) {
        Ok(()) if !interface.is_established(path.endpoint) => return false,
        Err(error) if !replace_path(net, interfaces, id, &error) => {
            net.channels[id].on_path(PathEvent::Failed(error));
            net.channels.review(id);
            return false;
        }
        _ => {}
    }
    net.channels[id].take_early();
    net.channels[id].on_path(PathEvent::Established);
    net.bind(id);
    true
}

/// [`dial::sending_channel`], for a `try_` call, whose caller may retry it with no progress between.
pub fn sending_channel(net: &mut Connections, interfaces: &mut Interfaces, endpoint: Endpoint) -> Result<ChannelId> {
    let channel = dial::sending_channel(net, interfaces, endpoint)?;
    if net.channels[channel].is_trying() && review(net, interfaces, channel) {
        net.channels.schedule_send(channel);
    }
    Ok(channel)
}
