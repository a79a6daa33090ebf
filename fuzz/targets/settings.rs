//! Settings, as lines of `NAME=VALUE`. A number in place of the name stands for that setting.
#![no_main]

use ucs::{ErrorKind, Settings};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut settings = Settings::default();
    for (name, value) in text.lines().take(8).filter_map(|line| line.split_once('=')) {
        let name = name.parse().map_or(name, |number: usize| Settings::ALL[number % Settings::ALL.len()].name);
        let before = settings.get(name).map(str::to_owned);
        match settings.set(name, value) {
            Ok(()) => {
                _ = Settings::default().with(name, settings.get(name).unwrap()).expect("what is shown can be set")
            }
            Err(error) => {
                assert_eq!((error.kind(), settings.get(name)), (ErrorKind::InvalidSetting, before.as_deref()))
            }
        }
    }
    std::hint::black_box((settings.transports().allows("tcp"), settings.net_devices().allows(text)));
});
