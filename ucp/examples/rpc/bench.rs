//! Times the echo between two processes, by turns with length-prefixed frames on a plain tokio socket over loopback.
//!
//! Each kind has one call under way, and uses its buffers again. A figure is the median of the turns' mean round trips.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use ucp::Settings;

use super::{Client, ECHO, PATIENCE, Result, admit, driven_worker, serve, start_child};

/// Each size, with the calls in a turn.
const SIZES: [(usize, u32); 4] = [(64, 500), (64 << 10, 200), (1 << 20, 20), (16 << 20, 2)];
const TURNS: usize = 21;

/// The reader's buffer takes a short frame in one system call, and a long one passes it by.
type Socket = BufReader<TcpStream>;

async fn write_frame(socket: &mut Socket, body: &[u8]) -> Result<()> {
    let len = (body.len() as u64).to_be_bytes();
    let mut parts = &mut [IoSlice::new(&len), IoSlice::new(body)][..];
    while !parts.is_empty() {
        let written = socket.write_vectored(parts).await?;
        IoSlice::advance_slices(&mut parts, written);
    }
    Ok(())
}

async fn read_frame(socket: &mut Socket, body: &mut Vec<u8>) -> Result<()> {
    body.resize(socket.read_u64().await? as usize, 0);
    socket.read_exact(body).await?;
    Ok(())
}

async fn echo_frames(listener: TcpListener) -> Result<()> {
    let (mut socket, mut body) = (BufReader::new(listener.accept().await?.0), Vec::new());
    socket.get_ref().set_nodelay(true)?;
    while read_frame(&mut socket, &mut body).await.is_ok() {
        write_frame(&mut socket, &body).await?;
    }
    Ok(())
}

fn settings(transport: &str) -> Result<Settings> {
    Ok(Settings::from_env()?.with("UCX_TLS", transport)?.with("UCX_NET_DEVICES", "lo")?)
}

/// Prints its two addresses, and serves until the plain socket is closed.
pub async fn server(transport: &str) -> Result<()> {
    let worker = driven_worker(settings(transport)?)?;
    let (ours, plain) = (worker.listen(([127, 0, 0, 1], 0).into())?, TcpListener::bind("127.0.0.1:0").await?);
    serve(&worker, ECHO, None);
    println!("{} {}", ours.local_address(), plain.local_addr()?);
    tokio::spawn(admit(worker, ours, mpsc::unbounded_channel().0));
    tokio::spawn(echo_frames(plain)).await?
}

fn median_us(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e6
}

pub async fn run() -> Result<()> {
    println!("transport,bytes,rucx_us,plain_us");
    for transport in ["shm", "tcp"] {
        let (mut server, addresses) = start_child(&["--bench-server", transport]).await?;
        let (ours, plain) = addresses.split_once(' ').ok_or("the server gave no addresses")?;
        let client = Client::connect(settings(transport)?, ours.parse()?)?;
        let mut socket = BufReader::new(TcpStream::connect(plain).await?);
        socket.get_ref().set_nodelay(true)?;
        for (len, calls) in SIZES {
            let request = Bytes::from_iter((0..len).map(|at| (at % 251) as u8));
            let (mut times, mut replies) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
            for kind in (0..2 * (1 + TURNS)).map(|turn| turn % 2) {
                let (reply, began) = (&mut replies[kind], Instant::now());
                for _ in 0..calls {
                    if kind == 0 {
                        *reply = client.call(ECHO, request.clone(), std::mem::take(reply), PATIENCE).await?;
                    } else {
                        write_frame(&mut socket, &request).await?;
                        read_frame(&mut socket, reply).await?;
                    }
                }
                times[kind].push(began.elapsed() / calls);
                assert!(*reply == request, "the echo differs");
                reply.fill(0);
            }
            // The first turn of each kind is a warm-up.
            let [ours, plain] = times.map(|mut times| median_us(times.split_off(1)));
            println!("{transport},{len},{ours:.2},{plain:.2}");
        }
        client.worker.close(client.server).await.result?;
        drop(socket);
        server.wait()?;
    }
    Ok(())
}
