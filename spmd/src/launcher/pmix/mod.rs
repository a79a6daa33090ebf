//! A client of PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` offer it. The library is opened on need.
#![allow(unsafe_code)]

mod abi;

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{ptr, slice};

use super::version::{self, VERSION};
use crate::error::{Error, Result};
use abi::{ByteObject, Data, Functions, Info, Proc, Value};

const ADDRESS_KEY: &CStr = c"rucx.address";

/// A connection to the launcher. The library lets any thread call.
#[derive(Debug)]
pub(super) struct Client {
    functions: Functions,
    me: Proc,
    size: usize,
}

/// A copy of what `PMIx_Get` gave.
enum Fetched {
    Number(u32),
    Bytes(Vec<u8>),
    Other,
}

/// Threads that `body` starts have every signal blocked, so that signals go to the program's own.
fn with_signals_blocked<R>(body: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all` before `pthread_sigmask` reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let value = body();
    // SAFETY: the call above initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    value
}

fn load(library: &str) -> Result<Functions> {
    Functions::load(library).map_err(|error| {
        Error::Launcher(format!(
            "the launcher offers PMIx, but {error}; install the PMIx library or add its folder to LD_LIBRARY_PATH, \
             or use srun --mpi=pmi2 or MPICH's mpiexec"
        ))
    })
}

impl Client {
    /// Connects to the server that the `PMIX_` variables name.
    pub fn connect() -> Result<Client> {
        static JOINED: AtomicBool = AtomicBool::new(false);
        let mut client = Client { functions: load(abi::LIBRARY)?, me: Proc { nspace: [0; 256], rank: 0 }, size: 0 };
        // Relaxed: it guards no data.
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err(Error::Misuse("a process can join its job only once"));
        }
        // SAFETY: `me` has room for the answer, and there are no directives.
        let status = with_signals_blocked(|| unsafe { (client.functions.init)(&mut client.me, ptr::null_mut(), 0) });
        client.check(status, "PMIX_RANK is set, but joining the launcher's PMIx server")?;
        client.size = match client.get(abi::RANK_WILDCARD, abi::JOB_SIZE, "asking PMIx for the job's size")? {
            Fetched::Number(size) if client.me.rank < size => size as usize,
            _ => return Err(Error::Launcher(format!("PMIx gave no size of the job above rank {}", client.me.rank))),
        };
        Ok(client)
    }

    pub fn rank(&self) -> usize {
        self.me.rank as usize
    }

    pub fn size(&self) -> usize {
        self.size
    }

    fn check(&self, status: c_int, action: &str) -> Result<()> {
        if status == abi::SUCCESS {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let name = unsafe { CStr::from_ptr((self.functions.error_string)(status)) };
        Err(Error::Launcher(format!("{action} failed: {} ({status})", name.to_string_lossy())))
    }

    fn get(&self, rank: u32, key: &CStr, action: &str) -> Result<Fetched> {
        let (owner, mut value) = (Proc { rank, ..self.me }, ptr::null_mut());
        // SAFETY: the pointers are valid for the call, and there are no directives.
        self.check(unsafe { (self.functions.get)(&owner, key.as_ptr(), ptr::null(), 0, &mut value) }, action)?;
        // SAFETY: the value is ours, and `kind` tells its member. It and its bytes come from `malloc`; only the
        // later versions of the library have a function to free them.
        unsafe {
            let fetched = match value.as_ref() {
                Some(Value { kind: abi::TYPE_UINT32, data }) => Fetched::Number(data.uint32),
                Some(Value { kind: abi::TYPE_BYTE_OBJECT, data }) if !data.bo.bytes.is_null() => {
                    let bytes = slice::from_raw_parts(data.bo.bytes, data.bo.size).to_vec();
                    libc::free(data.bo.bytes.cast());
                    Fetched::Bytes(bytes)
                }
                _ => Fetched::Other,
            };
            libc::free(value.cast());
            Ok(fetched)
        }
    }

    fn fence(&self, directives: &[Info]) -> Result<()> {
        let everyone = Proc { rank: abi::RANK_WILDCARD, ..self.me };
        // The library takes a pointer with no elements for a mistake.
        let first = directives.first().map_or(ptr::null(), |_| directives.as_ptr());
        // SAFETY: both arrays have the lengths given.
        let status = unsafe { (self.functions.fence)(&everyone, 1, first, directives.len()) };
        self.check(status, "waiting for the other ranks in PMIx")
    }

    /// Publishes `mine` and returns what every rank published, in rank order.
    pub fn exchange(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut record = [VERSION.as_bytes(), b":", mine].concat();
        let bo = ByteObject { bytes: record.as_mut_ptr(), size: record.len() };
        let mut value = Value { kind: abi::TYPE_BYTE_OBJECT, data: Data { bo } };
        // SAFETY: the library copies the key and the bytes before it returns.
        let status = unsafe { (self.functions.put)(abi::SCOPE_GLOBAL, ADDRESS_KEY.as_ptr(), &mut value) };
        self.check(status, "giving PMIx this rank's address")?;
        // SAFETY: the client is initialised.
        self.check(unsafe { (self.functions.commit)() }, "publishing this rank's address by PMIx")?;

        // Every rank needs every address, so one collective is cheaper than a request for each.
        let value = Value { kind: abi::TYPE_BOOL, data: Data { flag: true } };
        let mut collect = Info { key: [0; 512], flags: 0, value };
        collect.key[..abi::COLLECT_DATA.count_bytes()].copy_from_slice(abi::COLLECT_DATA.to_bytes());
        self.fence(&[collect])?;
        (0..self.size).map(|rank| self.fetch(rank)).collect()
    }

    fn fetch(&self, rank: usize) -> Result<Vec<u8>> {
        let action = format!("asking PMIx for the address of rank {rank}");
        let Fetched::Bytes(record) = self.get(rank as u32, ADDRESS_KEY, &action)? else {
            return Err(Error::Launcher(format!("{action} gave no bytes")));
        };
        version::strip(rank, &record).map(<[u8]>::to_vec)
    }

    pub fn barrier(&self) -> Result<()> {
        self.fence(&[])
    }

    /// Tells the launcher that this rank ends in good order.
    pub fn finalize(&self) -> Result<()> {
        // SAFETY: there are no directives. After this the library refuses calls with a status.
        self.check(unsafe { (self.functions.finalize)(ptr::null(), 0) }, "leaving PMIx")
    }

    /// Asks the launcher to end the job, and gives it `grace` to.
    pub fn abort(&self, code: u8, grace: Duration) {
        // SAFETY: the message is a C string, and no list of processes means all.
        let status =
            unsafe { (self.functions.abort)(code.into(), c"a rank ended the job".as_ptr(), ptr::null_mut(), 0) };
        if status == abi::SUCCESS {
            std::thread::sleep(grace);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_the_cure() {
        let error = load("libpmix.so.absent").unwrap_err().to_string();
        assert!(error.contains("libpmix.so.absent") && error.contains("LD_LIBRARY_PATH"), "{error}");
    }
}
