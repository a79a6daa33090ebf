//! An owner that becomes another program, which has its process id and memory at its region's address.

use std::os::unix::process::CommandExt;
use std::process::Command;

use ucp::Access;

use super::traffic::*;
use crate::harness::{Run, assert_bytes, pattern, suites};

suites! {
    #[on(SHM)] fault_exec_test {
        the_next_program_is_neither_read_nor_written,
    }
}

const LEN: usize = 16 << 10;
const IS_NEXT: &str = "FAULT_EXEC_TEST_IS_NEXT";

/// Memory at the same address in every program.
fn fixed_memory(bytes: &[u8]) -> *mut u8 {
    let address = std::ptr::without_provenance_mut(0x20_0000_0000);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: the call replaces no mapping, and the copy fills the one that it has made.
    unsafe {
        let start = libc::mmap(address, bytes.len(), libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        assert_eq!(start, address);
        start.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        start.cast()
    }
}

fn the_next_program_is_neither_read_nor_written(run: &Run) {
    let role = run.role("owner", |run, channel| {
        if std::env::var_os(IS_NEXT).is_some() {
            let start = fixed_memory(&pattern(2, LEN));
            channel.send(b"replaced");
            channel.receive(&mut ());
            // SAFETY: the mapping stays, and the peer has finished.
            return assert_bytes(unsafe { std::slice::from_raw_parts(start, LEN) }, &pattern(2, LEN), "its memory");
        }
        let owner = worker(run);
        // SAFETY: the mapping stays, and only the region uses it.
        let region =
            unsafe { owner.context().register_raw(fixed_memory(&pattern(1, LEN)), LEN, Access::all()) }.unwrap();
        [owner.address().to_bytes(), region.pack_key()].iter().for_each(|bytes| channel.send(bytes));
        channel.receive(&mut ());
        panic!("{}", Command::new("/proc/self/exe").args(std::env::args_os().skip(1)).env(IS_NEXT, "y").exec());
    });
    // Within a page it goes through a file, and otherwise by attach.
    for (is_put, len) in [(false, 8), (false, LEN), (true, 8), (true, LEN)] {
        let (mut child, mut peer) = (role.spawn(), worker(run));
        let [address, key] = [(); 2].map(|()| child.receive(&mut ()));
        let to = connect(&mut peer, &address);
        let key = peer.unpack_key(to, &key).unwrap();
        let mut operate = || {
            let mut block = ucp::Batch::new();
            block.push(0, 0, len);
            let bytes = pattern(1, len);
            let request =
                if is_put { peer.put_batch(to, bytes, &key, block) } else { peer.get_batch(to, bytes, &key, block) };
            let flush = peer.flush(to);
            [request, flush].map(|request| alone(&mut peer, request).result.is_ok())
        };
        assert_eq!(operate(), [true; 2]);
        child.send(b"become another");
        child.receive(&mut ());
        let [has_ended_well, is_flushed] = operate();
        assert!(!has_ended_well || (is_put && !is_flushed), "{len} bytes");
        child.send(b"check");
        child.finish(&mut ());
    }
}
