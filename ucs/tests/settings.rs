//! Settings as people type them.

use std::time::Duration;

use ucs::{ErrorKind, Settings};

fn with(name: &str, value: &str) -> Settings {
    Settings::default().with(name, value).unwrap()
}

#[test]
fn transport_lists_take_aliases_spaces_and_negation() {
    let allowed = |value| ["self", "shm", "tcp"].map(|name| with("UCX_TLS", value).transports().allows(name));
    assert_eq!(allowed(" SM , tcp\r\n"), [false, true, true]);
    assert_eq!(allowed("^tcp"), [true, true, false]);
    assert_eq!(allowed("posix,cma,self,"), [true, true, false]);
    assert_eq!(allowed(""), [true; 3]);
    assert_eq!(allowed("ALL"), [true; 3]);
}

#[test]
fn transport_names_keep_the_meaning_that_ucx_gives_them() {
    for (value, meaning) in [
        ("srd,tcp,sm,self", "self shm tcp"),
        ("^gga_mlx5", "self shm tcp verbs"),
        ("rc_x,ud_x:aux,tcp:aux,SM", "shm verbs"),
        ("\\tcp,self,no_such_thing", "self tcp"),
        ("^posix", "self shm tcp verbs"),
        ("^sysv,tcp", "self shm verbs"),
        ("^sysv,posix", "self tcp verbs"),
        ("^mm,rc_x", "self tcp verbs"),
        ("^ib,tcp:aux", "self shm tcp"),
    ] {
        let settings = with("UCX_TLS", value);
        let allowed = ["self", "shm", "tcp", "verbs"].into_iter().filter(|name| settings.transports().allows(name));
        assert_eq!(allowed.collect::<Vec<_>>().join(" "), meaning, "{value}");
    }
    assert_eq!(["^cma", "^knem", "posix"].map(|value| *with("UCX_TLS", value).shm_cma()), [false, true, true]);
}

#[test]
fn a_device_range_stands_for_each_of_its_numbers() {
    let settings = with("UCX_NET_DEVICES", "eth[9-10],mlx5_[0-1]:1");
    assert_eq!(settings.net_devices().named(), ["eth9", "eth10", "mlx5_0:1", "mlx5_1:1"]);
    let settings = with("UCX_NET_DEVICES", "^eth[0-1]");
    assert_eq!(["eth1", "eth2"].map(|name| settings.net_devices().allows(name)), [false, true]);
}

#[test]
fn thresholds_may_differ_within_and_between_hosts() {
    for (value, meaning) in [
        ("intra:auto,inter:auto", [None, None]),
        ("Intra: 8k, inter:1m", [Some(8192), Some(1 << 20)]),
        ("16k,intra:inf", [Some(usize::MAX), Some(16_384)]),
        ("inter:auto,1k", [Some(1024), None]),
        ("inter:0", [None, Some(0)]),
    ] {
        assert_eq!([true, false].map(|near| with("UCX_RNDV_THRESH", value).rendezvous_threshold_for(near)), meaning);
    }
}

#[test]
fn protocol_tables_are_shown_when_ucx_would_show_some() {
    let shown = |value, level| *with("UCX_PROTO_INFO", value).with("UCX_LOG_LEVEL", level).unwrap().protocol_info();
    assert!(shown("used", "WARN") && shown("*tag*", "warn") && shown("auto", "debug") && shown("auto", "print"));
    assert!(!shown("auto", "info") && !shown("n", "debug"));
}

#[test]
fn a_given_default_is_told_from_an_absent_value() {
    let name = "RUCX_UNEXPECTED_BUDGET";
    let all = [Settings::default(), with(name, "64M"), with(name, "1G").with(name, " ").unwrap()];
    assert_eq!(all.each_ref().map(|settings| settings.is_given(name)), [false, true, false]);
    assert_eq!(all.each_ref().map(|settings| settings.get(name)), [Some("64M"); 3]);
}

#[test]
fn a_device_is_chosen_with_or_without_its_port() {
    let settings = with("net_devices", "mlx5_0, rxe0:2");
    assert_eq!(
        ["mlx5_0:1", "rxe0:2", "rxe0:1", "lo"].map(|name| settings.net_devices().allows(name)),
        [true, true, false, false]
    );
}

#[test]
fn sizes_and_times_take_units() {
    for (text, size) in [("64k", 65_536), ("64KB", 65_536), ("1.5 MiB", 3 << 19), ("0", 0), ("INF", usize::MAX)] {
        assert_eq!(*with("UCX_RNDV_THRESH", text).rendezvous_threshold(), Some(size));
    }
    assert_eq!(*with("UCX_RNDV_THRESH", "Auto").rendezvous_threshold(), None);
    assert_eq!(*with("RUCX_TCP_TIMEOUT", "1500 ms").tcp_timeout(), Duration::from_millis(1500));
    assert_eq!(*with("UCX_TCP_PORT_RANGE", "5000 - 5009").tcp_port_range(), 5000..=5009);
}

#[test]
fn a_bad_value_names_the_key_the_value_and_the_choices() {
    for (name, value, choice) in [
        ("UCX_TLS", "tpc", "tcp"),
        ("UCX_TLS", "cuda", "tcp"),
        ("UCX_RNDV_THRESH", "-1", "64k"),
        ("UCX_RNDV_THRESH", "1,5k", "64k"),
        ("UCX_RNDV_THRESH", "near:1k", "intra"),
        ("UCX_NET_DEVICES", "eth[1-0]", "eth[0-3]"),
        ("UCX_NET_DEVICES", "eth[0-4000000000]", "eth[0-3]"),
        ("UCX_PROTO_INFO", "maybe", "used"),
        ("UCX_TCP_PORT_RANGE", "9-1", "rising"),
        ("RUCX_SHM_RING_SIZE", "1", "64K"),
        ("RUCX_TCP_TIMEOUT", "1e400", "ms"),
        ("RUCX_STATS", "maybe", "y or n"),
    ] {
        let mut settings = Settings::default();
        let error = settings.set(name, value).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!([name, value, choice].iter().all(|part| error.cause().contains(part)), "{error}");
        assert_eq!(settings.get(name), Settings::default().get(name));
    }
}

#[test]
fn a_misspelt_key_gets_the_nearest_name() {
    let error = Settings::default().set("RUCX_STAT", "y").unwrap_err();
    assert!(error.cause().ends_with("RUCX_STATS"), "{error}");
}

#[test]
fn the_settings_page_is_in_step_with_the_code() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md")).unwrap();
    let row = |setting: &ucs::settings::Description| {
        let default = if setting.default.is_empty() { "unset".to_owned() } else { format!("`{}`", setting.default) };
        format!("| `{}` | {default} | {} |", setting.name, setting.meaning)
    };
    let rows: Vec<_> =
        page.lines().filter(|line| line.starts_with("| `UCX_") || line.starts_with("| `RUCX_")).collect();
    assert_eq!(rows, Settings::ALL.iter().map(row).collect::<Vec<_>>());
}
