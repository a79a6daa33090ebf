//! Times a prepared batch of 100,000 scattered blocks, from its posting to its end, on a sealed file and on the heap.
//! With blocks of one byte that is the library's own cost. See docs/performance.md.

use std::error::Error;
use std::fs::File;
use std::time::Instant;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use ucp::{Access, Batch, Buffer, Context, Settings};

const BLOCKS: usize = 100_000;
const ROUNDS: usize = 21;

fn main() -> Result<(), Box<dyn Error>> {
    let context = Context::new(Settings::default().with("UCX_TLS", "shm")?)?;
    let (owner, mut worker) = (context.worker().build()?, context.worker().build()?);
    let endpoint = worker.connect(&owner.address())?;
    for len in [1, 512] {
        let (size, mut batch) = (2 * BLOCKS * len, Batch::new());
        (0..BLOCKS).for_each(|block| _ = batch.push(block * len, (block * 7919 % BLOCKS * 2 * len) as u64, len));
        let file = File::from(memfd_create("pool", MemfdFlags::ALLOW_SEALING)?);
        file.set_len(size as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let sealed = context.register_file(&file, 0, size, Access::WRITE)?;
        for (name, pool) in [("sealed file", sealed), ("heap", context.register(vec![0; size], Access::WRITE)?)] {
            let key = worker.unpack_key(endpoint, &pool.pack_key())?;
            let (mut buffer, mut times) = (Buffer::from(vec![1; BLOCKS * len]), Vec::new());
            for _ in 0..ROUNDS {
                let began = Instant::now();
                let request = worker.put_batch(endpoint, buffer, &key, batch.clone());
                buffer = worker.wait(request).into_result()?.buffer;
                times.push(began.elapsed());
            }
            times.sort();
            println!("{name}, blocks of {len} B: {:.2?}", times[ROUNDS / 2]);
        }
    }
    Ok(())
}
