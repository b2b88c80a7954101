//! Hands a test over to libFuzzer, which ends the process.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::{env, fs};

#[cfg(fuzzing)]
use libfuzzer_sys as _;

type Check<'a> = &'a mut dyn FnMut(&[u8]) -> bool;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        callback: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

thread_local! {
    /// Leads to a [`Check`], since libFuzzer passes nothing of its caller's on.
    static CHECK: Cell<*mut ()> = const { Cell::new(std::ptr::null_mut()) };
}

/// A panic cannot leave this, and so aborts, which libFuzzer takes for a finding.
extern "C" fn try_input(start: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer passes so many bytes, on the thread on which `run` still holds the check.
    let (input, check) = unsafe { (std::slice::from_raw_parts(start, length), &mut *CHECK.get().cast::<Check<'_>>()) };
    check(input);
    0
}

/// `BILLET_CORPUS` is the folder of this test's inputs, and `BILLET_LIBFUZZER` has libFuzzer's flags.
pub fn run(seeds: &[Vec<u8>], mut check: Check<'_>) {
    let corpus = PathBuf::from(env::var_os("BILLET_CORPUS").expect("run this through `cargo xtask fuzz`"));
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{index}")), seed).expect("the corpus can be written");
    }
    let (flags, corpus) = (env::var("BILLET_LIBFUZZER").unwrap_or_default(), corpus.to_string_lossy());
    let words = ["fuzz", &corpus].into_iter().chain(flags.lines());
    let words = Vec::from_iter(words.map(|word| CString::new(word).expect("a flag has no NUL")));
    let pointers = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]));
    let (mut count, mut arguments) = (c_int::try_from(words.len()).expect("there are few flags"), pointers.as_ptr());
    CHECK.set((&raw mut check).cast());
    // SAFETY: the arguments are laid out as those of `main`, and outlive the call.
    unsafe { LLVMFuzzerRunDriver(&raw mut count, &raw mut arguments, try_input) };
}
