//! A peer's side of the handshake on TCP, written from `docs/wire.md`.

use std::io::{Read, Result, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

pub const PATIENCE: Duration = Duration::from_secs(10);
const TAKES_BONDS: [u8; 4] = 2u32.to_le_bytes();

pub fn field(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u16).to_le_bytes(), body].concat()
}

fn greeting(body: &[u8]) -> Vec<u8> {
    [&b"rucx\x02\0"[..], &(8 + body.len() as u16).to_le_bytes(), body].concat()
}

pub fn take(mut socket: &TcpStream, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

/// Gives what follows the first eight bytes.
fn take_greeting(socket: &TcpStream) -> Result<Vec<u8>> {
    let start = take(socket, 8)?;
    take(socket, usize::from(u16::from_le_bytes([start[6], start[7]])) - 8)
}

fn prepare(socket: &TcpStream) -> Result<()> {
    // A close that resets leaves no port in use.
    rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO))?;
    socket.set_read_timeout(Some(PATIENCE)).and(socket.set_nodelay(true))
}

/// Calls whoever has this id and token, or this bond's key, with these fields in the hello.
pub fn call(to: SocketAddr, target: &[u8], fields: &[u8]) -> Result<TcpStream> {
    let mut socket = TcpStream::connect(to)?;
    prepare(&socket)?;
    socket.write_all(&greeting(&[target, &[1; 16], &TAKES_BONDS, fields].concat()))?;
    take_greeting(&socket)?;
    socket.write_all(&field(b'G', &[]))?;
    take(&socket, 1).map(|_| socket)
}

/// Answers a caller as whoever it asks for.
pub fn answer(mut socket: TcpStream) -> Result<TcpStream> {
    prepare(&socket)?;
    let hello = take_greeting(&socket)?;
    socket.write_all(&greeting(&[&hello[..8], &TAKES_BONDS].concat()))?;
    let start = take(&socket, 3)?;
    take(&socket, u16::from_le_bytes([start[1], start[2]]).into())?;
    socket.write_all(b"A").map(|()| socket)
}
