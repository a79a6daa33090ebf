//! A remote procedure call service on tokio: a server, concurrent calls with time-outs, a client that is killed, and
//! a graceful shutdown. A request is an active message whose header is the call's id. Its reply has that id as its tag.
//!
//! It needs the features `tokio` and `bytes`. With `--bench` it times the echo beside a plain tokio socket.

#[path = "rpc/bench.rs"]
mod bench;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use ucp::{AmMessage, Buffer, Context, Endpoint, ErrorKind, Selector, Settings, SharedListener, SharedWorker};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The procedures.
const ECHO: u32 = 1;
const SLOW_ECHO: u32 = 2;

const LONGEST: usize = 64 << 20;
/// The calls of one client that are answered at a time.
const CALLS_AT_ONCE: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);

fn driven_worker(settings: Settings) -> Result<SharedWorker> {
    let worker = Context::new(settings)?.worker().build_shared()?;
    tokio::spawn(worker.clone().drive());
    Ok(worker)
}

/// Answers one procedure's requests, each in a task of its own.
fn serve(worker: &SharedWorker, procedure: u32, delay: Option<Duration>) {
    let (worker, requests) = (worker.clone(), worker.am_receiver(procedure));
    let (spare, mut quotas) = (Arc::new(Mutex::new(Vec::new())), HashMap::<_, Arc<Semaphore>>::new());
    tokio::spawn(async move {
        loop {
            let (request, worker, spare) = (requests.next().await, worker.clone(), spare.clone());
            if quotas.len() == quotas.capacity() {
                quotas.retain(|_, quota| Arc::strong_count(quota) > 1);
            }
            let quota = quotas.entry(request.source()).or_insert_with(|| Semaphore::new(CALLS_AT_ONCE).into()).clone();
            tokio::spawn(async move {
                // A request that waits here counts against its client's budget, so a flood holds up only that client.
                let _permit = quota.acquire().await;
                // A request fails only if its client has gone or sent nonsense, and then nobody waits for a reply.
                let bytes = spare.lock().unwrap().pop().unwrap_or_default();
                if let Ok(bytes) = echo(&worker, request, bytes, delay).await {
                    spare.lock().unwrap().push(bytes);
                }
            });
        }
    });
}

async fn echo(worker: &SharedWorker, request: AmMessage, bytes: Vec<u8>, delay: Option<Duration>) -> Result<Vec<u8>> {
    let (client, id) = (request.source(), u64::from_le_bytes(request.header().try_into()?));
    if let Some(delay) = delay {
        tokio::time::sleep(delay).await;
    }
    let body = worker.receive_into(request, Buffer::growing(bytes, LONGEST)).await.into_result()?.buffer;
    let body = body.into_vec().expect("it was a vector");
    let sent = worker.tag_send(client, id, body).deadline(Instant::now() + PATIENCE).await.into_result()?;
    Ok(sent.buffer.into_vec().expect("it was a vector"))
}

/// Accepts clients, and reports how each has ended.
async fn admit(worker: SharedWorker, listener: SharedListener, ends: mpsc::UnboundedSender<ErrorKind>) {
    loop {
        let Ok(client) = listener.accept().await else { continue };
        let (worker, ends) = (worker.clone(), ends.clone());
        tokio::spawn(async move {
            let cause = worker.ended(client).await;
            _ = worker.close(client).await;
            _ = ends.send(cause.kind());
        });
    }
}

#[derive(Clone)]
struct Client {
    worker: SharedWorker,
    server: Endpoint,
    calls: Arc<AtomicU64>,
}

impl Client {
    fn connect(settings: Settings, address: SocketAddr) -> Result<Self> {
        let worker = driven_worker(settings)?;
        let server = worker.lock().connect_to(address, &[])?;
        Ok(Self { worker, server, calls: Arc::default() })
    }

    /// Gives the reply in `reply`, which grows to fit it.
    async fn call(&self, procedure: u32, request: Bytes, reply: Vec<u8>, timeout: Duration) -> ucp::Result<Vec<u8>> {
        let (id, deadline) = (self.calls.fetch_add(1, Ordering::Relaxed), Instant::now() + timeout);
        let selector = Selector::tag(id).sent_by(self.server);
        let answer = self.worker.tag_recv(selector, Buffer::growing(reply, LONGEST)).deadline(deadline);
        let sent = self.worker.am_send(self.server, procedure, &id.to_le_bytes(), request).deadline(deadline).await;
        let answer = match sent.result {
            Ok(()) => answer.await.into_result(),
            Err(error) => Err(error),
        };
        if answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            // A reply that comes after all would wait for a receive for ever.
            self.worker.lock().tag_discard(selector, Some(deadline + 10 * PATIENCE));
        }
        Ok(answer?.buffer.into_vec().expect("it was a vector"))
    }
}

/// The client that is killed. It makes one call, says so, and waits.
async fn doomed_client(address: SocketAddr) -> Result<()> {
    let client = Client::connect(Settings::from_env()?, address)?;
    client.call(ECHO, Bytes::from_static(b"hello"), Vec::new(), PATIENCE).await?;
    println!("called");
    tokio::time::sleep(PATIENCE).await;
    Ok(())
}

/// Runs this program again, and gives the first line that it prints.
async fn start_child(arguments: &[&str]) -> Result<(std::process::Child, String)> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut child = command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(child.stdout.take().expect("it is piped")));
    Ok((child, tokio::task::spawn_blocking(move || lines.next()).await?.ok_or("the child said nothing")??))
}

async fn demonstrate() -> Result<()> {
    let server = driven_worker(Settings::from_env()?)?;
    serve(&server, ECHO, None);
    serve(&server, SLOW_ECHO, Some(Duration::from_millis(200)));
    let (listener, (report, mut ends)) = (server.listen(([127, 0, 0, 1], 0).into())?, mpsc::unbounded_channel());
    let address = listener.local_address();
    let admitting = tokio::spawn(admit(server, listener, report));

    let client = Client::connect(Settings::from_env()?, address)?;
    let call = |index: u8| {
        let (client, request) = (client.clone(), Bytes::from(vec![index; 1 << index]));
        async move { client.call(ECHO, request.clone(), Vec::new(), PATIENCE).await.map(|reply| reply == request) }
    };
    for is_right in JoinSet::from_iter((0..24).map(call)).join_all().await {
        assert!(is_right?);
    }
    println!("24 concurrent calls over {}", client.worker.lock().endpoint_info(client.server)?.transport);

    let late = client.call(SLOW_ECHO, Bytes::from_static(b"late"), Vec::new(), Duration::from_millis(20)).await;
    assert_eq!(late.map_err(|error| error.kind()), Err(ErrorKind::TimedOut));
    client.call(SLOW_ECHO, Bytes::new(), Vec::new(), PATIENCE).await?;
    assert_eq!(client.worker.lock().stats().unexpected_messages, 0);
    println!("a call timed out, and its reply was discarded");

    let (mut child, _) = start_child(&["--doomed-client", &address.to_string()]).await?;
    child.kill().and_then(|()| child.wait())?;
    assert_eq!(ends.recv().await, Some(ErrorKind::PeerFailed));
    println!("a client was killed, and the server heard of it");

    // The port goes first, so that no client comes while the others finish.
    admitting.abort();
    client.call(ECHO, Bytes::new(), Vec::new(), PATIENCE).await?;
    client.worker.close(client.server).deadline(Instant::now() + PATIENCE).await.result?;
    assert_eq!([ends.recv().await, ends.recv().await], [Some(ErrorKind::PeerClosed), None]);
    println!("the last client left in good order");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => demonstrate().await,
        ["--doomed-client", address] => doomed_client(address.parse()?).await,
        ["--bench"] => tokio::spawn(bench::run()).await?,
        ["--bench-server", transport] => bench::server(transport).await,
        _ => Err("usage: rpc [--bench]".into()),
    }
}
