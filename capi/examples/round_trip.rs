//! Times an 8-byte tagged round trip through the Rust API and through `libucp.so.0`.
//!
//! `round_trip LIBRARY`, with `UCX_TLS` naming the transport. Two threads alternate short batches of
//! the two, so that both meet the same placement of cores. Each batch reads the clock twice.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_uint, c_void};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;
use std::{env, mem, ptr, thread};

use abi::*;

#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../src/abi/mod.rs"]
mod abi;

const BATCHES: usize = 201;
const TRIPS: u32 = 1000;
const TAG: u64 = 7;

/// Gives the other thread an address, and takes its address.
type Swap<'a> = &'a dyn Fn(&[u8]) -> Vec<u8>;

/// One round trip a call. Each side posts its receive first; the side that `starts` then sends.
fn through_rust(starts: bool, swap: Swap<'_>) -> impl FnMut() + use<> {
    let context = ucp::Context::new(ucp::Settings::from_env().unwrap()).unwrap();
    let mut worker = context.worker().build().unwrap();
    let peer = ucp::Address::from_bytes(&swap(&worker.address().to_bytes())).unwrap();
    let (endpoint, mut buffer) = (worker.connect(&peer).unwrap(), ucp::Buffer::from(vec![0; 8]));
    let send = move |worker: &mut ucp::Worker| {
        while let Err(error) = worker.try_tag_send(endpoint, TAG, &[0; 8][..]) {
            assert!(error.would_block(), "{error}");
            worker.progress();
        }
    };
    move || {
        let mut receive = worker.tag_recv(TAG, mem::take(&mut buffer));
        if starts {
            send(&mut worker);
        }
        buffer = loop {
            match worker.test(&mut receive) {
                Some(outcome) => break outcome.into_result().unwrap().buffer,
                None => worker.progress(),
            };
        };
        if !starts {
            send(&mut worker);
        }
    }
}

/// The same through the C interface.
///
/// # Safety
/// `path` names a `libucp.so.0`.
unsafe fn through_c(path: &CStr, starts: bool, swap: Swap<'_>) -> impl FnMut() + use<> {
    // SAFETY: the symbols have their headers' types, zeros are valid parameters, and each request is waited for.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "cannot load {path:?}");
        macro_rules! load {
            ($name:literal ($($argument:ty),*) $(-> $result:ty)?) => {
                mem::transmute::<Opaque, unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                    libc::dlsym(library, $name.as_ptr()),
                )
            };
        }
        let init = load!(c"ucp_init_version" (c_uint, c_uint, &ucp_params_t, Opaque, &mut Opaque) -> Status);
        let create = load!(c"ucp_worker_create" (Opaque, &ucp_worker_params_t, &mut Opaque) -> Status);
        let address = load!(c"ucp_worker_get_address" (Opaque, &mut *const u8, &mut usize) -> Status);
        let connect = load!(c"ucp_ep_create" (Opaque, &ucp_ep_params_t, &mut Opaque) -> Status);
        let send = load!(c"ucp_tag_send_nbx" (Opaque, *const c_void, usize, u64, &ucp_request_param_t) -> Opaque);
        let receive = load!(c"ucp_tag_recv_nbx" (Opaque, Opaque, usize, u64, u64, &ucp_request_param_t) -> Opaque);
        let status = load!(c"ucp_request_check_status" (Opaque) -> Status);
        let progress = load!(c"ucp_worker_progress" (Opaque) -> c_uint);
        let free = load!(c"ucp_request_free"(Opaque));

        let [mut context, mut worker, mut endpoint] = [ptr::null_mut(); 3];
        let params = ucp_params_t { field_mask: UCP_PARAM_FIELD_FEATURES, features: 1, ..mem::zeroed() };
        assert_eq!(init(1, 22, &params, ptr::null_mut(), &mut context), UCS_OK);
        assert_eq!(create(context, &mem::zeroed(), &mut worker), UCS_OK);
        let (mut ours, mut len) = (ptr::null(), 0);
        assert_eq!(address(worker, &mut ours, &mut len), UCS_OK);
        let theirs = swap(std::slice::from_raw_parts(ours, len));
        let params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
            address: theirs.as_ptr(),
            ..mem::zeroed()
        };
        assert_eq!(connect(worker, &params, &mut endpoint), UCS_OK);

        let finish = move |request: Opaque| {
            if !request.is_null() {
                while status(request) == UCS_INPROGRESS {
                    progress(worker);
                }
                assert_eq!(status(request), UCS_OK);
                free(request);
            }
        };
        let (plain, out, mut buffer) = (mem::zeroed::<ucp_request_param_t>(), 0u64, 0u64);
        move || {
            let request = receive(worker, (&raw mut buffer).cast(), 8, TAG, u64::MAX, &plain);
            if starts {
                finish(send(endpoint, (&raw const out).cast(), 8, TAG, &plain));
            }
            finish(request);
            if !starts {
                finish(send(endpoint, (&raw const out).cast(), 8, TAG, &plain));
            }
        }
    }
}

/// Nanoseconds for each round trip of a batch.
fn batch(trip: &mut impl FnMut()) -> f64 {
    let began = Instant::now();
    (0..TRIPS).for_each(|_| trip());
    began.elapsed().as_nanos() as f64 / f64::from(TRIPS)
}

fn side(path: &CStr, starts: bool, to: Sender<Vec<u8>>, from: Receiver<Vec<u8>>) -> Vec<[f64; 2]> {
    let mut core = rustix::thread::CpuSet::new();
    core.set(starts.into());
    rustix::thread::sched_setaffinity(None, &core).expect("cores 0 and 1");
    let swap = |ours: &[u8]| to.send(ours.to_vec()).ok().and_then(|()| from.recv().ok()).unwrap();
    // SAFETY: the user names the library.
    let (mut rust, mut c) = (through_rust(starts, &swap), unsafe { through_c(path, starts, &swap) });
    let times = (0..BATCHES).map(|_| [batch(&mut rust), batch(&mut c)]).collect();
    swap(&[]);
    times
}

fn main() {
    let path = CString::new(env::args().nth(1).expect("usage: round_trip DIR/lib/libucp.so.0")).unwrap();
    let ((to_other, from_main), (to_main, from_other)) = (channel(), channel());
    let times = thread::scope(|scope| {
        scope.spawn(|| side(&path, false, to_main, from_main));
        side(&path, true, to_other, from_other)
    });
    let median = |of: fn(&[f64; 2]) -> f64| {
        let mut values: Vec<f64> = times.iter().map(of).collect();
        *values.select_nth_unstable_by(BATCHES / 2, f64::total_cmp).1
    };
    let (rust, c, ratio) = (median(|pair| pair[0]), median(|pair| pair[1]), median(|pair| pair[1] / pair[0]));
    println!("Rust {rust:.0} ns, C {c:.0} ns, median ratio {ratio:.3}");
}
