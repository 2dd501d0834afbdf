//! The tests of one transport's own operations, through uct's safe handles.

mod link;
mod messages;
mod rma;

use anyhow::Result;
use rucx_uct::{Capabilities, Limits};

use super::one_sided::Kind;
use super::options::{Layout, Size};
use super::{Session, Shape, Test};
use link::Link;

pub(super) const TESTS: &[Test] = &[
    Test::paired("am_lat", "UCT active message latency", |it| messages::run(it, Shape::PingPong)),
    Test::paired("put_lat", "UCT put latency", |it| rma::run(it, Kind::PutAndAnswer, 1)),
    Test::paired("add_lat", "UCT atomic add latency", |it| rma::run(it, Kind::AddAndAnswer, 1)),
    Test::paired("get", "UCT get latency", |it| rma::run(it, Kind::Get, 1)),
    Test::paired("fadd", "UCT fetch-and-add latency", |it| rma::run(it, Kind::FetchAdd, 1)),
    Test::paired("swap", "UCT swap latency", |it| rma::run(it, Kind::Swap, 1)),
    Test::paired("cswap", "UCT compare-and-swap latency", |it| rma::run(it, Kind::CompareSwap, 1)),
    Test::paired("am_bw", "UCT active message bandwidth and rate", |it| {
        messages::run(it, Shape::Stream)
    }),
    Test::paired("put_bw", "UCT put bandwidth and rate", |it| rma::run(it, Kind::Put, 32)),
    Test::paired("get_bw", "UCT get bandwidth and rate", |it| rma::run(it, Kind::Get, 32)),
    Test::paired("add_mr", "UCT atomic add rate", |it| rma::run(it, Kind::Add, 1)),
];

/// The three forms of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Short,
    Bcopy,
    Zcopy,
}

/// One kind of operation on the interface under test.
struct Operation {
    name: &'static str,
    /// The capability for each [`Form`].
    needs: [Capabilities; 3],
    limits: Limits,
    /// Bytes of `-s` that the limits do not count.
    header: usize,
}

impl Operation {
    /// Each size, with the form that `-D` names or else the first that takes it. A sweep ends at
    /// the transport's limit.
    fn plan(&self, session: &Session, link: &Link) -> Result<Vec<(Size, Form)>> {
        let asked = match session.params.layouts[..] {
            [] => None,
            [Layout::Short] => Some(Form::Short),
            [Layout::Bcopy | Layout::Shortiov] => Some(Form::Bcopy),
            [Layout::Zcopy] => Some(Form::Zcopy),
            _ => misuse!("UCT tests take one layout with -D: short, bcopy or zcopy"),
        };
        let Limits { max_short, max_bcopy, max_zcopy, .. } = self.limits;
        let forms = [(Form::Short, max_short), (Form::Bcopy, max_bcopy), (Form::Zcopy, max_zcopy)];
        let mut usable = forms.to_vec();
        usable.retain(|&(form, _)| asked.is_none_or(|asked| asked == form));
        usable.retain(|&(form, _)| link.has(self.needs[form as usize]));
        let name = asked.map_or(self.name.into(), |form| format!("{}_{form:?}", self.name));
        let (name, resource) = (name.to_lowercase(), link.interface.resource());
        let Some(largest) = usable.iter().map(|(_, most)| most.saturating_add(self.header)).max()
        else {
            anyhow::bail!("{resource} has no {name}; `rucx info -d` shows what it has");
        };
        let mut plan = Vec::new();
        for size in session.params.sizes() {
            let Some(payload) = size.bytes().checked_sub(self.header) else {
                misuse!("a size of {} is less than the header's {}", size.bytes(), self.header);
            };
            // Above a page, prefer zero-copy where the transport has it.
            let fitting = usable.iter().filter(|&&(_, most)| payload <= most).map(|it| it.0);
            let form = if payload <= 4096 {
                fitting.min_by_key(|&it| it as u8)
            } else {
                fitting.max_by_key(|&it| it as u8)
            };
            let limit = format!("{name} on {resource} takes at most {largest} bytes");
            match form {
                Some(form) => plan.push((size, form)),
                None if plan.is_empty() => anyhow::bail!("{limit}, not {}", size.bytes()),
                None => {
                    session.remark(&format!("{limit}; the sweep ends there"));
                    break;
                }
            }
        }
        Ok(plan)
    }
}
