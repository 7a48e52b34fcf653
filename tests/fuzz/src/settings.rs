//! Shunt's variables, and libvma's.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use shunt_settings::{DEFINITIONS, Effect, Settings, Source, libvma_variables};

use crate::input::Input;

const NUMBERS: [&str; 10] =
    ["0", "1", "16", "-1", "0x20", "1.5", "4_096", "2147483648", "18446744073709551616", "0-3,8"];
const UNITS: [&str; 9] = ["", "", "", "k", " MiB", "G", "us", "µs", "min"];
const WORDS: [&str; 10] =
    ["on", "auto", "none", "latency", "forever", "eth0,eth1", "'x'", "/a/%d", "packet", ""];

/// A value that is refused is named and changes nothing. The settings that result fit together,
/// and what `shunt config` prints gives the same ones again.
pub fn settings(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    let environment: Vec<_> = (0..=input.below(4)).map(|_| variable(input)).collect();
    let parsed = Settings::parse(environment.iter().cloned());
    let settings = &parsed.settings;

    assert!(settings.send_queue.is_power_of_two() && settings.receive_queue.is_power_of_two());
    assert!((1..=settings.send_queue / 2).contains(&settings.signal_interval));
    assert!((1..=settings.receive_queue / 2).contains(&settings.receive_batch));
    for warning in &parsed.warnings {
        assert!(!warning.to_string().contains(char::is_control), "{warning:?}");
    }
    if let [_] = environment[..]
        && !parsed.warnings.is_empty()
    {
        assert_eq!(*settings, Settings::default());
        assert!(DEFINITIONS.iter().all(|definition| parsed.source(definition) == Source::Default));
    }

    let shown = DEFINITIONS.iter().map(|definition| (definition.name, (definition.show)(settings)));
    // Quotes keep the value's own quotes and outer spaces.
    let again = Settings::parse(shown.map(|(name, value)| (name, format!("'{value}'"))));
    assert_eq!(again.warnings, []);
    for definition in DEFINITIONS {
        assert_eq!((definition.show)(&again.settings), (definition.show)(settings));
    }
    parsed.warnings.is_empty()
}

fn variable(input: &mut Input) -> (OsString, OsString) {
    let own = &DEFINITIONS[input.below(DEFINITIONS.len())];
    let name = match input.below(8) {
        0..4 => own.name.to_owned(),
        4 => "VMA_SPEC".to_owned(),
        _ => {
            let effective: Vec<_> =
                libvma_variables().filter(|it| matches!(it.effect, Effect::Sets(_))).collect();
            format!("{}{}", input.pick(&["VMA_", "XLIO_"]), input.pick(&effective).name)
        }
    };
    let value = match input.below(4) {
        0 => (own.show)(&Settings::default()),
        1 => input.pick(&WORDS).to_owned(),
        _ => format!("{}{}", input.pick(&NUMBERS), input.pick(&UNITS)),
    };
    let (mut name, mut value) = (name.into_bytes(), value.into_bytes());
    if input.one_in(8) {
        input.damage(&mut name);
    }
    input.damage(&mut value);
    (OsString::from_vec(name), OsString::from_vec(value))
}
