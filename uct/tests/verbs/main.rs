//! What only the verbs transport does. `scripts/ci/verbs` runs the ignored tests on Soft-RoCE, and
//! `scripts/ci/verbs-stand-in` on the stand-in for libibverbs.

mod failures;
mod layout;
mod one_sided;
mod peer;
mod stand_in;
mod traffic;

use uct::{ErrorKind, Interface, MemoryDomain, Settings, Transport};

#[test]
fn other_transports_work_whether_or_not_there_is_a_device() {
    let domain = MemoryDomain::new(Settings::default()).unwrap();
    let has_device = domain.devices().unwrap().iter().any(|device| device.transport == Transport::Verbs);
    let refusal = Interface::builder(&domain, Transport::Verbs).open().err().map(|error| error.kind());
    assert_eq!(refusal, (!has_device).then_some(ErrorKind::Unsupported));
    Interface::builder(&domain, Transport::Shm).open().unwrap();
}

/// Soft-RoCE has a link-local GID at index 0, and prefers the IPv4 one after it.
#[test]
#[ignore = "needs a verbs device"]
fn the_gid_index_can_be_chosen() {
    let open = |index| {
        let domain = MemoryDomain::new(Settings::default().with("UCX_IB_GID_INDEX", index).unwrap()).unwrap();
        Interface::builder(&domain, Transport::Verbs).open()
    };
    let error = open("0").unwrap().connect(&open("auto").unwrap().address(), &[]).unwrap_err();
    assert!(error.kind() == ErrorKind::Unreachable && error.cause().contains("link-local"), "{error}");
    assert_eq!(open("255").unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
#[ignore = "needs a verbs device"]
fn net_devices_chooses_ports() {
    let ports = |choice: &str| {
        let domain = MemoryDomain::new(Settings::default().with("UCX_NET_DEVICES", choice).unwrap()).unwrap();
        let ports = domain.devices().unwrap().into_iter().filter(|device| device.transport == Transport::Verbs);
        let opened = Interface::builder(&domain, Transport::Verbs).open().map(|open| open.attributes().devices.clone());
        (ports.map(|port| port.name).collect::<Vec<_>>(), opened.ok())
    };
    let name = ports("all").0.remove(0);
    assert_eq!(ports(&name), (vec![name.clone()], Some(vec![name.clone()])));
    assert!(!ports(&format!("^{name}")).0.contains(&name));
    assert_eq!(ports("lo"), (Vec::new(), None));
}
