//! Loads kernel modules by name or alias, from depmod's text indexes.

use std::cell::OnceCell;
use std::ffi::CString;
use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};

use crate::files;

/// `MODULE_INIT_COMPRESSED_FILE`: the kernel unpacks the file.
const COMPRESSED: ModuleInitFlags = ModuleInitFlags::from_bits_retain(4);

#[derive(Default)]
pub struct Index {
    folder: String,
    dependencies: String,
    soft: String,
    aliases: String,
    /// Each alias's [`initials`] and place in the text. Parsing them all for every device would be much of a boot.
    places: OnceCell<Vec<(Option<u16>, Range<usize>)>>,
    built_in: String,
}

/// The first two letters, unless either is a wildcard or has another spelling.
fn initials(text: &str) -> Option<u16> {
    text.as_bytes()
        .first_chunk()
        .filter(|two| two.iter().all(u8::is_ascii_alphanumeric))
        .map(|two| u16::from_ne_bytes(*two))
}

fn stem(path: &str) -> &str {
    path.rsplit('/').next().and_then(|file| file.split('.').next()).unwrap_or_default()
}

/// Whether a path such as `kernel/fs/dm-mod.ko.xz` is that of a module. Dashes and underscores are alike.
fn is_module(path: &str, name: &str) -> bool {
    same_name(stem(path), name)
}

/// As the kernel spells it.
fn name_of(path: &str) -> String {
    stem(path).replace('-', "_")
}

fn same_name(a: &str, b: &str) -> bool {
    let fold = |byte: u8| if byte == b'-' { b'_' } else { byte };
    a.len() == b.len() && a.bytes().map(fold).eq(b.bytes().map(fold))
}

/// Matches as fnmatch(3) does, in which modules' aliases are written.
fn fits(pattern: &str, request: &str) -> bool {
    // Nearly every pattern fails within its literal start, which spares the call.
    let literal = pattern.split(['*', '?', '[']).next().unwrap_or_default();
    if literal.len() == pattern.len() || !request.starts_with(literal) {
        return same_name(pattern, request);
    }
    let (Ok(pattern), Ok(request)) = (CString::new(pattern), CString::new(request)) else { return false };
    // SAFETY: both pointers lead to strings that end in NUL and outlive the call.
    unsafe { nix::libc::fnmatch(pattern.as_ptr(), request.as_ptr(), 0) == 0 }
}

/// The kernel applies a `module.option=value` of its command line only to what is built in. The rest is up to us.
fn options(module: &str, command_line: &str) -> String {
    // Left to themselves, these make a link that takes the name which a config is likeliest to give its own.
    let defaults = ["bonding.max_bonds=0", "dummy.numdummies=0"];
    let words = defaults.into_iter().chain(command_line.split_whitespace().take_while(|word| *word != "--"));
    let own = words.filter_map(|word| word.split_once('.')).filter(|(name, _)| same_name(name, module));
    own.map(|(_, option)| option).collect::<Vec<&str>>().join(" ")
}

/// That of the running kernel.
pub(crate) fn folder() -> String {
    format!("/usr/lib/modules/{}", files::attribute("/proc/sys/kernel/osrelease"))
}

/// Loads these on another processor. Whoever needs one still requires it, and so waits for it or learns what is wrong.
pub fn load_ahead(names: &'static [&'static str]) {
    let load = move || Index::open().map(|index| names.iter().for_each(|name| drop(index.load(name))));
    let _ = std::thread::Builder::new().spawn(load);
}

impl Index {
    pub fn open() -> Result<Self> {
        let folder = folder();
        let read =
            |name: &str| fs::read_to_string(format!("{folder}/{name}")).with_context(|| format!("{folder}/{name}"));
        Ok(Self {
            dependencies: read("modules.dep")?,
            soft: read("modules.softdep")?,
            aliases: read("modules.alias")?,
            places: OnceCell::new(),
            built_in: read("modules.builtin")?,
            folder,
        })
    }

    /// Loads the module of this name, or every module that has it as an alias. It is an error if there is none.
    pub fn require(&self, request: &str) -> Result<()> {
        let built_in = || self.built_in.lines().any(|path| is_module(path, request));
        ensure!(self.load(request)? || built_in(), "this image has no module {request}");
        Ok(())
    }

    /// The names of those that [`Index::load`] would load.
    pub fn modules_for(&self, request: &str) -> Vec<String> {
        let mut plan = Vec::new();
        self.plan(request, false, 0, &mut plan);
        plan.into_iter().map(|(path, _)| name_of(path)).collect()
    }

    /// Returns whether there was anything to load.
    pub fn load(&self, request: &str) -> Result<bool> {
        let mut plan = Vec::new();
        self.plan(request, false, 0, &mut plan);
        let (mut result, mut failed) = (Ok(!plan.is_empty()), Vec::new());
        for (path, optional) in plan {
            // The kernel would refuse it too, with a line for each unknown symbol.
            let inserted = match failed.iter().find(|other: &&&str| self.needs(path, other)) {
                Some(other) => Err(anyhow!("{} needs {}, which is not loaded", name_of(path), name_of(other))),
                None => self.insert(path),
            };
            if let Err(error) = inserted {
                failed.push(path);
                result = if optional { result } else { result.and(Err(error)) };
            }
        }
        result
    }

    /// A module's file, and those of the modules that it needs.
    fn entry(&self, name: &str) -> Option<(&str, &str)> {
        self.dependencies.lines().filter_map(|line| line.split_once(':')).find(|(path, _)| is_module(path, name))
    }

    fn needs(&self, path: &str, other: &str) -> bool {
        self.entry(&name_of(path)).is_some_and(|(_, all)| all.split_whitespace().any(|one| one == other))
    }

    /// The patterns that may fit, each with its module.
    fn aliases_near(&self, request: &str) -> impl Iterator<Item = (&str, &str)> {
        let (mut end, wanted) = (0, initials(request));
        let place = |line: &str| {
            end += line.len();
            line.strip_prefix("alias ").map(|rest| (initials(rest), end - rest.len()..end))
        };
        let places = self.places.get_or_init(|| self.aliases.split_inclusive('\n').filter_map(place).collect());
        let near = places.iter().filter(move |(initials, _)| initials.is_none() || *initials == wanted);
        near.filter_map(|(_, place)| self.aliases.get(place.clone())?.trim_end().rsplit_once(' '))
    }

    /// Appends files in the order in which they must be loaded, each with whether it may fail.
    fn plan<'a>(&'a self, request: &str, optional: bool, depth: u8, plan: &mut Vec<(&'a str, bool)>) {
        let named = if request.contains(':') { None } else { self.entry(request) };
        let entries: Vec<(&str, &str)> = match named {
            Some(named) => vec![named],
            None => {
                let aliases = self.aliases_near(request);
                aliases.filter(|(pattern, _)| fits(pattern, request)).filter_map(|(_, name)| self.entry(name)).collect()
            }
        };
        let mut later = Vec::new();
        for path in entries.into_iter().flat_map(|(path, needs)| needs.split_whitespace().rev().chain([path])) {
            if plan.iter().any(|(planned, _)| *planned == path) {
                continue;
            }
            let soft = self.soft.lines().filter_map(|line| line.strip_prefix("softdep ")?.split_once(' '));
            for (_, lists) in soft.filter(|(name, _)| depth < 4 && is_module(path, name)) {
                let list = |title: &str| {
                    let words = lists.split_once(title).map_or("", |(_, rest)| rest).split_whitespace();
                    words.take_while(|word| !word.ends_with(':'))
                };
                list("pre:").for_each(|name| self.plan(name, true, depth + 1, plan));
                later.extend(list("post:"));
            }
            plan.push((path, optional));
        }
        later.into_iter().for_each(|name| self.plan(name, true, depth + 1, plan));
    }

    fn insert(&self, path: &str) -> Result<()> {
        let name = name_of(path);
        if files::attribute(format!("/sys/module/{name}/initstate")) == "live" {
            return Ok(());
        }
        let file = File::open(Path::new(&self.folder).join(path)).with_context(|| format!("cannot open {path}"))?;
        let options = CString::new(options(&name, &files::attribute("/proc/cmdline")))?;
        match finit_module(&file, &options, if path.ends_with(".ko") { ModuleInitFlags::empty() } else { COMPRESSED }) {
            Ok(()) | Err(Errno::EEXIST) => Ok(()),
            Err(error) => Err(error).with_context(|| format!("cannot load {name}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_gets_its_options_from_the_command_line() {
        let line =
            "quiet usb-storage.delay_use=5 a=usb_storage.b bonding.max_bonds=2 usb_storage.x=1.5 -- usb_storage.y";
        assert_eq!(options("usb_storage", line), "delay_use=5 x=1.5");
        assert_eq!([options("bonding", line), options("usb", line)], ["max_bonds=0 max_bonds=2", ""]);
    }

    #[test]
    fn modules_are_found_by_name_or_alias_and_follow_what_they_need() {
        let index = Index {
            dependencies: "fs/ext4.ko: fs/jbd2.ko lib/crc16.ko\nfs/jbd2.ko: lib/crc16.ko\nlib/crc16.ko:\n\
                           c/crc32c_generic.ko:\nusb/usb-storage.ko.xz:\nipmi.ko:\ndevintf.ko: ipmi.ko\n"
                .into(),
            soft: "softdep jbd2 pre: crc32c post: ext4\nsoftdep ipmi post: devintf\n".into(),
            aliases: "# A note\nalias fs-ext4 ext4\nalias crc32c crc32c_generic\nalias *:disk usb_storage\n\
                      alias u-s usb_storage\nalias usb:v03EBp2002d0[1-2]*dc* usb_storage\n"
                .into(),
            ..Index::default()
        };
        let ext4 =
            [("lib/crc16.ko", false), ("c/crc32c_generic.ko", true), ("fs/jbd2.ko", false), ("fs/ext4.ko", false)];
        let storage = [("usb/usb-storage.ko.xz", false)];
        for (request, expected) in [
            ("ext4", &ext4[..]),
            ("fs-ext4", &ext4),
            ("usb_storage", &storage),
            ("usb:v03EBp2002d0200dc00", &storage),
            ("usb:v03EBp2002d0300dc00", &[]),
            ("any:disk", &storage),
            ("u_s", &storage),
            ("ipmi", &[("ipmi.ko", false), ("devintf.ko", true)]),
            ("ext", &[]),
        ] {
            let mut plan = Vec::new();
            index.plan(request, false, 0, &mut plan);
            assert_eq!(plan, expected, "{request}");
        }
        assert!(index.needs("fs/ext4.ko", "lib/crc16.ko") && !index.needs("fs/jbd2.ko", "fs/ext4.ko"));
    }
}
