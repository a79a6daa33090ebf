//! A tokio server and its clients, which meet at a socket address. Each client uploads a stream, and gets its
//! checksum back in a tagged message. One has the wrong password, and is rejected.
//!
//! It needs the feature `tokio`. They share a process here, and nothing else: only the port passes between them.

use std::error::Error;
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use ucp::{Context, Endpoint, ErrorKind, Listener, Selector, Settings, SharedWorker};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PASSWORD: &[u8] = b"open up";
const CHECKSUM: u64 = 1;
const CLIENTS: usize = 4;

#[tokio::main]
async fn main() -> Result<()> {
    let worker = driven_worker()?;
    let listener = worker.lock().listen(([127, 0, 0, 1], 0).into())?;
    let address = listener.local_address();
    let server = tokio::spawn(serve(worker, listener));

    let worker = driven_worker()?;
    let stranger = worker.lock().connect_to(address, b"let me in")?;
    let answer = worker.post(|worker| worker.flush(stranger)).await.result;
    assert_eq!(answer.map_err(|error| error.kind()), Err(ErrorKind::Rejected));
    worker.lock().abort(stranger)?;

    let clients: JoinSet<_> = (0..CLIENTS).map(|index| upload(worker.clone(), address, index * 1_000_000)).collect();
    clients.join_all().await.into_iter().collect::<Result<()>>()?;
    server.await?
}

/// A worker whose progress is made by a task, which sleeps on tokio's reactor.
fn driven_worker() -> Result<SharedWorker> {
    let worker = Context::new(Settings::from_env()?)?.worker().build_shared()?;
    tokio::spawn(worker.clone().drive());
    Ok(worker)
}

fn checksum(sum: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(sum, |sum, &byte| sum.wrapping_mul(31).wrapping_add(byte.into()))
}

async fn serve(worker: SharedWorker, listener: Listener) -> Result<()> {
    let mut sessions = JoinSet::new();
    while sessions.len() < CLIENTS {
        let request = worker.until(|_| listener.next_request()).await;
        if request.private_data() == PASSWORD {
            let client = worker.lock().accept(request)?;
            sessions.spawn(session(worker.clone(), client));
        } else {
            request.reject();
        }
    }
    sessions.join_all().await.into_iter().collect()
}

async fn session(worker: SharedWorker, client: Endpoint) -> Result<()> {
    let (mut stream, mut chunk, mut sum) = (worker.stream(client), vec![0; 1 << 16], 0);
    while let count @ 1.. = stream.read(&mut chunk).await? {
        sum = checksum(sum, &chunk[..count]);
    }
    worker.post(|worker| worker.tag_send(client, CHECKSUM, sum.to_le_bytes().to_vec())).await.result?;
    Ok(worker.post(|worker| worker.close(client)).await.result?)
}

async fn upload(worker: SharedWorker, address: SocketAddr, len: usize) -> Result<()> {
    let server = worker.lock().connect_to(address, PASSWORD)?;
    // Waits until the server has accepted.
    worker.post(|worker| worker.flush(server)).await.result?;
    let transport = worker.lock().endpoint_info(server)?.transport;

    let data: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
    let mut stream = worker.stream(server);
    stream.write_all(&data).await?;
    stream.shutdown().await?;

    let answer = worker.post(|worker| worker.tag_recv(Selector::tag(CHECKSUM).sent_by(server), vec![0; 8])).await;
    assert_eq!(answer.into_result()?.buffer.into_vec().expect("it was a vector"), checksum(0, &data).to_le_bytes());
    println!("{transport}: the server's checksum of {len} bytes is right");
    Ok(worker.post(|worker| worker.close(server)).await.result?)
}
