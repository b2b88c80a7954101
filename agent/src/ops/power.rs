//! The power button.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::thread::JoinHandle;

use billet_init::services;
use billet_sys::files;
use nix::libc::input_event;

const EV_KEY: u16 = 1;
const KEY_POWER: u16 = 116;

/// A reader for each input device that has a power key.
#[derive(Default)]
pub struct Buttons(BTreeMap<String, JoinHandle<io::Result<()>>>);

impl Buttons {
    pub fn rescan(&mut self) {
        self.0.retain(|_, reader| !reader.is_finished());
        for device in files::names("/sys/class/input").into_iter().filter(|name| name.starts_with("event")) {
            if has_power_key(&files::attribute(format!("/sys/class/input/{device}/device/capabilities/key"))) {
                let path = format!("/dev/input/{device}");
                self.0.entry(device).or_insert_with(|| std::thread::spawn(move || watch(&path)));
            }
        }
    }
}

/// The kernel prints the set of keys as 64-bit words in hexadecimal, the highest first.
fn has_power_key(bitmap: &str) -> bool {
    let word = bitmap.rsplit(' ').nth(usize::from(KEY_POWER / 64)).and_then(|word| u64::from_str_radix(word, 16).ok());
    word.is_some_and(|word| word >> (KEY_POWER % 64) & 1 == 1)
}

fn watch(path: &str) -> io::Result<()> {
    let pressed = [&EV_KEY.to_ne_bytes()[..], &KEY_POWER.to_ne_bytes(), &1_i32.to_ne_bytes()].concat();
    let (mut device, mut event) = (File::open(path)?, [0; size_of::<input_event>()]);
    loop {
        device.read_exact(&mut event)?;
        if event.ends_with(&pressed) {
            services::shut_down(services::POWER_OFF, "the power button was pressed").map_err(io::Error::other)?;
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_power_key_is_found_in_a_capability_bitmap() {
        for (bitmap, has) in
            [("10000000000000 0", true), ("8000 10000000000000 0", true), ("4000 0 0", false), ("0", false)]
        {
            assert_eq!(super::has_power_key(bitmap), has, "{bitmap}");
        }
    }
}
