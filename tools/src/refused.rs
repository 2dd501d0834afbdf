//! The flags of UCX's tools that do not apply to rucx. Each is refused by name, with the reason.

use std::marker::PhantomData;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, Error};

/// One tool of UCX.
pub(crate) trait Tool {
    /// Each flag as its usage spells it, such as `-T` or `-K PORT`, and why it does not apply.
    const REFUSED: &[(&str, &str)];
}

/// Flattened into a subcommand's arguments, it fails their parsing if they have one of those flags.
#[derive(Clone, Debug)]
pub(crate) struct Refused<T>(PhantomData<T>);

impl<T> Default for Refused<T> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

fn name_of(usage: &str) -> &str {
    usage.split_once(' ').map_or(usage, |(name, _)| name)
}

impl<T: Tool> clap::Args for Refused<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::REFUSED.iter().map(|&(usage, _)| {
            let name = name_of(usage);
            let flag = match name.strip_prefix("--") {
                Some(long) => Arg::new(name).long(long),
                None => Arg::new(name).short(name.chars().last()),
            };
            let flag = flag.hide(true);
            if name == usage { flag.action(ArgAction::Count) } else { flag.num_args(0..=1) }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Tool> clap::FromArgMatches for Refused<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        for &(usage, reason) in T::REFUSED {
            let name = name_of(usage);
            if matches.value_source(name) == Some(ValueSource::CommandLine) {
                let message = format!("{name} does not apply to rucx: {reason}");
                return Err(Error::raw(ErrorKind::UnknownArgument, message));
            }
        }
        Ok(Self(PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(drop)
    }
}
