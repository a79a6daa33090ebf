//! Addresses with their TCP routes, keys, and the introductions that carry addresses to a listener.
#![no_main]

#[path = "../../uct/src/fields.rs"]
mod fields;
#[path = "../../uct/src/transport/tcp/routes.rs"]
#[allow(dead_code)]
mod routes;

/// What `routes` needs. It is compiled here so that a damaged route is read and never dialled.
mod sys {
    pub fn network_id() -> u64 {
        1
    }
}

use std::cell::RefCell;
use std::time::Duration;

use arbitrary::Arbitrary;
use fuzz::{Damage, context};
use ucp::{Access, Address, Atomic, Region, RemoteKey, Worker};
use uct::raw::RawInterfaceBuilder;
use uct::{Interface, MemoryDomain, Transport, limits};

#[derive(Arbitrary, Debug)]
enum Input {
    Address(Damage),
    Route(Damage, bool),
    Key { region: u8, damage: Damage, offset: u64, len: u8 },
    Introduction(Damage),
}

struct Rig {
    worker: Worker,
    own: ucp::Endpoint,
    /// Two regions for anything, and two that nothing may change.
    regions: [Region; 4],
    listener: ucp::Listener,
    caller: Interface,
    introduction: Vec<u8>,
}

impl Rig {
    fn new() -> Self {
        let mut worker = context().worker().wakeup(true).build().unwrap();
        let address = worker.address();
        let own = worker.connect(&address).unwrap();
        let regions = [Access::all(), Access::READ].map(|access| {
            [context().allocate(100, access).unwrap(), context().register(vec![0; 100], access).unwrap()]
        });
        let loopback = ([127, 0, 0, 1], 0).into();
        let domain = MemoryDomain::new(fuzz::closed_world()).unwrap();
        let recorder = uct::Listener::bind(&domain, loopback, || {}).unwrap();
        worker.connect_to(recorder.local_address(), b"private").unwrap();
        let heard =
            std::iter::repeat_with(|| worker.wait_until(Some(Duration::from_millis(1)), |_| recorder.next_request()));
        let introduction = heard.flatten().next().unwrap().introduction().to_vec();
        Self {
            listener: worker.listen(loopback).unwrap(),
            caller: Interface::builder(&domain, Transport::Tcp).no_devices().wakeup(true).open().unwrap(),
            regions: regions.concat().try_into().unwrap(),
            worker,
            own,
            introduction,
        }
    }

    fn run(&mut self, input: &Input) {
        let worker = &mut self.worker;
        match input {
            Input::Address(damage) => {
                let bytes = damage.done_to(&worker.address().to_bytes());
                let Ok(address) = Address::from_bytes(&bytes) else { return };
                assert_eq!(Address::packed_len(&bytes), Ok(address.to_bytes().len()));
                assert_eq!(Address::from_bytes(&address.to_bytes()).as_ref(), Ok(&address));
                let mut stranger = context().worker().build().unwrap();
                _ = stranger.connect(&address).and_then(|endpoint| stranger.endpoint_info(endpoint));
            }
            Input::Route(damage, same_host) => {
                let addresses = ["127.0.0.1:1", "192.0.2.1:2", "[2001:db8::1]:3"].map(|text| text.parse().unwrap());
                let own = routes::Route::new(addresses.to_vec());
                assert!(own.candidates(&damage.done_to(&own.pack()), *same_host) != Ok(Vec::new()));
            }
            &Input::Key { region, ref damage, offset, len } => {
                let bytes = damage.done_to(&self.regions[usize::from(region % 4)].pack_key());
                let Ok(key) = worker.unpack_key(self.own, &bytes) else { return };
                assert!(RemoteKey::packed_len(&bytes).unwrap() <= bytes.len());
                let requests = [
                    worker.put(self.own, vec![1; len.into()], &key, offset),
                    worker.get(self.own, vec![1; len.into()], &key, offset),
                    worker.atomic_fetch(self.own, Atomic::swap(1u64), &key, offset),
                    worker.atomic_post(self.own, Atomic::swap(1u32), &key, offset),
                    worker.flush(self.own),
                ];
                requests.into_iter().for_each(|request| _ = worker.wait(request));
                assert!(self.regions[2..].iter().all(|region| region.view().into_view().to_vec() == [0; 100]));
            }
            Input::Introduction(damage) => {
                let to = self.listener.local_address();
                let Ok(wire) = self.caller.connect_to(to, &damage.done_to(&self.introduction)) else { return };
                while self.caller.status(wire).is_ok() {
                    if let Some(request) = self.listener.next_request() {
                        assert!(request.private_data().len() <= limits::INTRODUCTION);
                        _ = worker.accept(request).map(|endpoint| worker.abort(endpoint));
                    }
                    self.caller.sleep(Some(Duration::from_micros(50))).unwrap();
                    self.caller.progress(|_, _| {});
                }
                self.caller.close(wire).unwrap();
            }
        }
        worker.progress();
    }
}

thread_local!(static RIG: RefCell<Rig> = RefCell::new(Rig::new()));

libfuzzer_sys::fuzz_target!(|input: Input| RIG.with_borrow_mut(|rig| rig.run(&input)));
