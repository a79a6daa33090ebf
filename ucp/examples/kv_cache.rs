//! A decode process fetches a request's KV cache from a prefill process, from GPU to GPU: scattered blocks of one pool for
//! each layer, by one batch with one notification. It needs a CUDA driver, and starts the second process itself.

use std::error::Error;
use std::io::{Read, Write, stdin, stdout};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Instant;

use ucp::{Access, Address, Batch, Buffer, Context, GpuBuffer, Settings, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LAYERS: usize = 10;
const BLOCK: usize = 4096;
const POOL_BLOCKS: usize = 1024;
/// How many blocks of each layer the request has.
const MOVED: usize = 1000;
/// The first fetch also maps the pools.
const FETCHES: usize = 3;
const FETCHED: u32 = 1;

/// Where the prefill process's allocator has put a block.
fn slot(block: usize) -> usize {
    block * 237 % POOL_BLOCKS
}

fn contents(layer: usize, block: usize) -> Vec<u8> {
    ((layer * MOVED + block) as u32 + 1).to_le_bytes().repeat(BLOCK / 4)
}

fn pools(blocks: usize) -> ucp::Result<Vec<GpuBuffer>> {
    (0..LAYERS).map(|_| GpuBuffer::allocate(0, blocks * BLOCK)).collect()
}

fn prefill(mut worker: Worker) -> Result<()> {
    let mut regions = Vec::new();
    for (layer, pool) in pools(POOL_BLOCKS)?.into_iter().enumerate() {
        // A kernel would do this, and the region would be made of `pool.after_stream(..)`.
        let mut bytes = vec![0; pool.len()];
        (0..MOVED).for_each(|block| bytes[slot(block) * BLOCK..][..BLOCK].copy_from_slice(&contents(layer, block)));
        pool.write(0, &bytes)?;
        regions.push(worker.context().register_gpu(pool, Access::READ)?);
    }
    for bytes in [worker.address().to_bytes()].into_iter().chain(regions.iter().map(|region| region.pack_key())) {
        stdout().write_all(&[&(bytes.len() as u16).to_le_bytes()[..], &bytes].concat())?;
    }
    stdout().flush()?;
    let (tell, notifications) = mpsc::channel();
    worker.set_am_handler(FETCHED, move |_, _| _ = tell.send(()));
    // Progress serves the regions. After a notification the blocks could be used for something else.
    (0..FETCHES).for_each(|_| _ = worker.wait_until(None, |_| notifications.try_recv().ok()));
    Ok(stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

fn decode(mut worker: Worker) -> Result<()> {
    let pools = pools(MOVED)?;
    let mut command = Command::new(std::env::current_exe()?);
    let mut peer = command.arg("prefill").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut output = peer.stdout.take().expect("it is piped");
    let mut hear = || -> Result<Vec<u8>> {
        let mut len = [0; 2];
        output.read_exact(&mut len)?;
        let mut bytes = vec![0; u16::from_le_bytes(len).into()];
        Ok(output.read_exact(&mut bytes).map(|()| bytes)?)
    };
    let endpoint = worker.connect(&Address::from_bytes(&hear()?)?)?;
    let keys = (0..LAYERS).map(|_| Ok(worker.unpack_key(endpoint, &hear()?)?)).collect::<Result<Vec<_>>>()?;

    let mut batch = Batch::new();
    for (layer, key) in keys.iter().enumerate() {
        batch.region(key);
        (0..MOVED)
            .for_each(|block| _ = batch.push((layer * MOVED + block) * BLOCK, (slot(block) * BLOCK) as u64, BLOCK));
    }
    batch.notify(FETCHED, b"request 7");
    let mut times = Vec::new();
    for _ in 0..FETCHES {
        let (began, all) = (Instant::now(), Buffer::parts(pools.iter().cloned().map(Buffer::from).collect()));
        let request = worker.get_batch(endpoint, all, &keys[0], batch.clone());
        // When it has finished, any kernel may read the blocks.
        worker.wait(request).result?;
        times.push(began.elapsed().as_micros());
    }
    for (layer, pool) in pools.iter().enumerate() {
        let mut bytes = vec![0; pool.len()];
        pool.read(0, &mut bytes)?;
        assert!(bytes.chunks(BLOCK).enumerate().all(|(block, found)| found == contents(layer, block)), "layer {layer}");
    }
    let staged = worker.endpoint_info(endpoint)?.gpu_staged;
    let way = staged.map_or("from GPU to GPU".to_owned(), |why| format!("through the host ({})", why.cause()));
    println!("{} blocks came {way} in {} us", LAYERS * MOVED, times.iter().min().expect("there were fetches"));
    assert!(peer.wait()?.success());
    Ok(())
}

fn main() -> Result<()> {
    let worker = Context::new(Settings::from_env()?)?.worker().wakeup(true).build()?;
    if std::env::args().nth(1).as_deref() == Some("prefill") { prefill(worker) } else { decode(worker) }
}
