//! A block cache moves scattered blocks into another's pools, one for each layer, by one prepared batch with one
//! notification, and fetches them back the same way. The owner lends its pools through windows, and revokes those before
//! it uses the blocks for something else.

use std::sync::mpsc;

use ucp::{Access, Batch, Context, ErrorKind, Region, Result, Role, Settings};

const LAYERS: usize = 4;
const BLOCK: usize = 4096;
const POOL_BLOCKS: usize = 1024;
/// How many blocks of each layer move.
const MOVED: usize = 750;
const STORED: u32 = 1;
const FETCHED: u32 = 2;

/// Where the owner's allocator has put a block.
fn slot(block: usize) -> usize {
    block * 237 % POOL_BLOCKS
}

/// The blocks of all layers are numbered in a row.
fn contents(number: usize) -> Vec<u8> {
    (number as u32 + 1).to_le_bytes().repeat(BLOCK / 4)
}

fn main() -> Result<()> {
    let (context, access) = (Context::new(Settings::from_env()?)?, Access::READ | Access::WRITE);
    let pools = (0..LAYERS).map(|_| context.register(vec![0; POOL_BLOCKS * BLOCK], access));
    let pools = pools.collect::<Result<Vec<_>>>()?;
    let windows = pools.iter().map(|pool| pool.window(.., access)).collect::<Result<Vec<_>>>()?;
    let owner = context.worker().build_shared()?;
    let (tell, notifications) = mpsc::channel();
    owner.lock().set_fallback_am_handler(move |_, message| _ = tell.send((message.id(), message.header().to_vec())));
    // On one host the blocks need nothing of the owner, and this thread only receives the notifications.
    owner.progress_thread(Role::Receive).spawn()?;
    // Between processes these travel as bytes, by any means.
    let (address, keys) = (owner.lock().address(), Vec::from_iter(windows.iter().map(Region::pack_key)));

    let context = Context::new(Settings::from_env()?)?;
    let mut worker = context.worker().wakeup(true).build()?;
    let endpoint = worker.connect(&address)?;
    let keys = keys.iter().map(|key| worker.unpack_key(endpoint, key)).collect::<Result<Vec<_>>>()?;
    let blocks: Vec<u8> = (0..LAYERS * MOVED).flat_map(contents).collect();
    let mut prepared = Batch::new();
    for (layer, key) in keys.iter().enumerate() {
        prepared.region(key);
        for block in 0..MOVED {
            prepared.push((layer * MOVED + block) * BLOCK, (slot(block) * BLOCK) as u64, BLOCK);
        }
    }
    // Clones share the list of blocks.
    let batch = |notification| prepared.clone().notify(notification, b"request 7").clone();

    let request = worker.put_batch(endpoint, blocks.clone(), &keys[0], batch(STORED));
    worker.wait(request).result?;
    // The notification comes after the data, so the owner may use the blocks as soon as it hears.
    assert_eq!(notifications.recv(), Ok((STORED, b"request 7".to_vec())));
    let mut stored = vec![0; BLOCK];
    for number in 0..LAYERS * MOVED {
        pools[number / MOVED].read(slot(number % MOVED) * BLOCK, &mut stored)?;
        assert!(stored == contents(number), "block {number} differs");
    }

    let request = worker.get_batch(endpoint, vec![0; blocks.len()], &keys[0], batch(FETCHED));
    let fetched = worker.wait(request).into_result()?.buffer.into_vec().expect("it was a vector");
    // This one tells the owner that it may free them.
    assert_eq!(notifications.recv(), Ok((FETCHED, b"request 7".to_vec())));
    assert!(fetched == blocks);

    // Had no notification come, this is how the owner would make sure that no late write lands in them.
    windows.iter().for_each(Region::revoke);
    let request = worker.put_batch(endpoint, blocks, &keys[0], batch(STORED));
    assert_eq!(worker.wait(request).result.map_err(|error| error.kind()), Err(ErrorKind::InvalidKey));

    println!("{}: {} blocks went there and back", worker.endpoint_info(endpoint)?.transport, LAYERS * MOVED);
    Ok(())
}
