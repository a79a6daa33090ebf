//! Two workers on two threads: tagged messages of growing size, an active message, and a remote counter.
//!
//! Set `UCX_TLS=tcp` or `UCX_TLS=shm` to choose the transport, and `UCX_PROTO_INFO=y` to see the protocols.

use std::sync::mpsc;

use ucp::{Access, Atomic, Buffer, Context, Result, Selector, Settings, Worker};

const KEY: u64 = 1;
const ECHO: u64 = 2;
const GOODBYE: u32 = 0;
const SIZES: [usize; 5] = [0, 8, 10_000, 100_000, 5_000_000];

fn main() -> Result<()> {
    let context = Context::new(Settings::from_env()?)?;
    let (mut client, server) = (context.worker().build()?, context.worker().build()?);
    // Between processes the address travels as `to_bytes()`, by any means.
    let endpoint = client.connect(&server.address())?;
    let server = std::thread::spawn(move || serve(server));

    for size in SIZES {
        let message: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
        let mut echo = vec![0; size];
        client.tag_send_blocking(endpoint, ECHO, &message)?;
        client.tag_recv_blocking(Selector::tag(ECHO).sent_by(endpoint), &mut echo)?;
        assert!(echo == message);
    }
    println!("{} echoes came back over {}", SIZES.len(), client.endpoint_info(endpoint)?.transport);

    let mut key = [0; 1024];
    client.tag_recv_blocking(KEY, &mut key)?;
    let key = client.unpack_key(endpoint, &key)?;
    for expected in 0..3 {
        let request = client.atomic_fetch(endpoint, Atomic::add(1u64), &key, 0);
        assert_eq!(client.wait(request).into_result()?.value, expected);
    }

    client.am_send_blocking(endpoint, GOODBYE, &[], "that is all")?;
    let closing = client.close(endpoint);
    client.wait(closing).result?;
    server.join().expect("the server does not panic")
}

fn serve(mut worker: Worker) -> Result<()> {
    let (tell, told) = mpsc::channel();
    worker.set_am_handler(GOODBYE, move |_, message| _ = tell.send(message));

    let mut client = None;
    for _ in SIZES {
        let request = worker.tag_recv(ECHO, Buffer::growing(Vec::new(), 1 << 30));
        let received = worker.wait(request).into_result()?;
        client = received.source;
        let request = worker.tag_send(client.expect("a message has a source"), ECHO, received.buffer);
        worker.wait(request).result?;
    }

    let counter = worker.context().allocate(8, Access::ATOMIC)?;
    worker.tag_send_blocking(client.expect("there was a message"), KEY, &counter.pack_key())?;
    let goodbye = worker.wait_until(None, |_| told.try_recv().ok()).expect("there is no timeout");
    println!("the client counted to {:?} and said {:?}", counter.word64(0)?, String::from_utf8_lossy(goodbye.data()));
    Ok(())
}
