//! A block cache moves scattered blocks into another's pool, by one batch with one notification, and fetches them
//! back the same way. The pool's owner makes no call meanwhile: its progress thread serves it.

use std::sync::mpsc;

use ucp::{Access, Batch, Context, Result, Role, Settings};

const BLOCK: usize = 4096;
const POOL_BLOCKS: usize = 4096;
/// How many blocks move.
const MOVED: usize = 3000;
const STORED: u32 = 1;
const FETCHED: u32 = 2;

/// Where the owner's allocator has put a block.
fn slot(block: usize) -> usize {
    block * 1237 % POOL_BLOCKS
}

fn contents(block: usize) -> Vec<u8> {
    (block as u32 + 1).to_le_bytes().repeat(BLOCK / 4)
}

fn main() -> Result<()> {
    let context = Context::new(Settings::from_env()?)?;
    let pool = context.allocate(POOL_BLOCKS * BLOCK, Access::READ | Access::WRITE)?;
    let owner = context.worker().build_shared()?;
    let (tell, notifications) = mpsc::channel();
    owner.lock().set_fallback_am_handler(move |_, message| _ = tell.send((message.id(), message.header().to_vec())));
    owner.progress_thread(Role::Receive).spawn()?;
    // Between processes these two travel as bytes, by any means.
    let (address, key) = (owner.lock().address(), pool.pack_key());

    let context = Context::new(Settings::from_env()?)?;
    let mut worker = context.worker().wakeup(true).build()?;
    let endpoint = worker.connect(&address)?;
    let key = worker.unpack_key(endpoint, &key)?;
    let blocks: Vec<u8> = (0..MOVED).flat_map(contents).collect();
    let batch = |notification| {
        let mut batch = Batch::new();
        for block in 0..MOVED {
            batch.push(block * BLOCK, (slot(block) * BLOCK) as u64, BLOCK);
        }
        batch.notify(notification, b"request 7");
        batch
    };

    let request = worker.put_batch(endpoint, blocks.clone(), &key, batch(STORED));
    worker.wait(request).result?;
    // The notification comes after the data, so the owner may use the blocks as soon as it hears.
    assert_eq!(notifications.recv(), Ok((STORED, b"request 7".to_vec())));
    let mut stored = vec![0; BLOCK];
    for block in 0..MOVED {
        pool.read(slot(block) * BLOCK, &mut stored)?;
        assert!(stored == contents(block), "block {block} differs");
    }

    let request = worker.get_batch(endpoint, vec![0; blocks.len()], &key, batch(FETCHED));
    let fetched = worker.wait(request).into_result()?.buffer.into_vec().expect("it was a vector");
    // This one tells the owner that it may free them.
    assert_eq!(notifications.recv(), Ok((FETCHED, b"request 7".to_vec())));
    assert!(fetched == blocks);

    println!("{}: {MOVED} blocks went there and back", worker.endpoint_info(endpoint)?.transport);
    Ok(())
}
