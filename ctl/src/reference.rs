//! Keeps `docs/commands.md` equal to the help of the commands.

use clap::{Arg, Command, CommandFactory};

const PAGE: &str = "../docs/commands.md";
const INTRODUCTION: &str = "# Commands

This page is generated from the help of `billet`. Exit status: 0 success, 1 refused or failed, 2 wrong usage.
";

fn item(argument: &Arg) -> String {
    let help = argument.get_help().map(ToString::to_string).unwrap_or_default();
    let short = argument.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    let takes_value = argument.get_action().takes_values();
    let defaults = argument
        .get_default_values()
        .iter()
        .filter(|_| takes_value)
        .map(|value| format!(" [default: {}]", value.display()));
    let variable = argument.get_env().map(|name| format!(" [or: ${}]", name.display()));
    format!("- `{short}{argument}`: {help}{}\n", defaults.chain(variable).collect::<String>())
}

fn describe(command: &Command, page: &mut String) {
    let name = command.get_bin_name().unwrap_or("billet");
    let is_own = |argument: &&Arg| argument.get_id() != "help" && (name == "billet" || !argument.is_global_set());
    let items: String = command.get_arguments().filter(is_own).map(item).collect();
    let about = command.get_about().map(ToString::to_string).unwrap_or_default();
    let level = if name.split(' ').count() > 2 { "###" } else { "##" };
    *page += &format!("\n{level} {name}\n\n{}.\n", about.trim_end_matches('.'));
    if !items.is_empty() {
        *page += &format!("\n{items}");
    }
    command
        .get_subcommands()
        .filter(|inner| inner.get_name() != "help" && !inner.is_hide_set())
        .for_each(|inner| describe(inner, page));
}

#[test]
fn the_command_reference_is_current() {
    let (mut command, mut page) = (crate::Cli::command(), INTRODUCTION.to_owned());
    command.build();
    describe(&command, &mut page);
    if std::env::var_os("BILLET_BLESS").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    assert!(std::fs::read_to_string(PAGE).unwrap() == page, "run `BILLET_BLESS=1 cargo test --workspace reference`");
}
