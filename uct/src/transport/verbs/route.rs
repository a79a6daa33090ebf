//! Asks the kernel whether a network device has a route to an IPv4 address. No packet is sent.

use std::net::Ipv4Addr;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{Immutable, IntoBytes};

/// A netlink header, an `rtmsg`, and three attributes.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Question {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_sender: [u32; 2],
    family_and_prefixes: [u8; 8],
    route_flags: u32,
    attributes: [Attribute; 3],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Attribute {
    len: u16,
    kind: u16,
    value: [u8; 4],
}

/// Asks for an entry of the table. Otherwise the kernel takes any address to be on the device's own link.
const RTM_F_FIB_MATCH: u32 = 0x2000;

fn ask(from: Ipv4Addr, to: Ipv4Addr, device: u32) -> Result<(), Errno> {
    let attributes =
        [(libc::RTA_SRC, from.octets()), (libc::RTA_DST, to.octets()), (libc::RTA_OIF, device.to_ne_bytes())];
    let question = Question {
        len: size_of::<Question>() as u32,
        kind: libc::RTM_GETROUTE,
        flags: libc::NLM_F_REQUEST as u16,
        sequence_and_sender: [0; 2],
        family_and_prefixes: [libc::AF_INET as u8, 32, 32, 0, 0, 0, 0, 0],
        route_flags: RTM_F_FIB_MATCH,
        attributes: attributes.map(|(kind, value)| Attribute { len: size_of::<Attribute>() as u16, kind, value }),
    };
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    net::send(&socket, question.as_bytes(), SendFlags::empty())?;
    // The kernel has answered by now: a header, and for an error its negative number.
    let mut answer = [0; 20];
    net::recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
    let [_, _, _, _, low, high, .., a, b, c, d] = answer;
    match (u16::from_ne_bytes([low, high]).into(), i32::from_ne_bytes([a, b, c, d])) {
        (libc::NLMSG_ERROR, code @ -4095..0) => Err(Errno::from_raw_os_error(-code)),
        _ => Ok(()),
    }
}

/// False too if the kernel cannot be asked: the connection's own set-up then finds out.
pub(super) fn is_missing(from: Ipv4Addr, to: Ipv4Addr, device: u32) -> bool {
    matches!(ask(from, to, device), Err(Errno::NETUNREACH | Errno::HOSTUNREACH))
}
