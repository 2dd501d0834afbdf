//! The public calls that plan and run. Each checks its arguments first.

use half::bf16;

use crate::error::{require, try_with_capacity};
use crate::lengths::Lengths;
use crate::problem::Problem;
use crate::run::{self, Outputs};
use crate::{Indexer, Inputs, Plan, Result, Sizes, Workspace};

/// What [`Indexer::select`] returns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Selection {
    /// The shape of both outputs, `[Q, 1, topk]`.
    pub shape: Vec<usize>,
    /// `sparse_indices`: for each query the positions of its best keys, best first, then -1.
    pub indices: Vec<i32>,
    /// `sparse_values`, if [`Indexer::return_value`] asked: their scores, then minus infinity.
    pub values: Option<Vec<bf16>>,
}

impl Selection {
    pub(crate) fn zeroed(indexer: &Indexer, problem: &Problem<'_>) -> Result<Self> {
        let len = problem.rows().saturating_mul(indexer.topk);
        Ok(Self {
            shape: [problem.query_axes.as_slice(), &[1, indexer.topk]].concat(),
            indices: zeroed("sparse_indices", len)?,
            values: indexer.return_value.then(|| zeroed("sparse_values", len)).transpose()?,
        })
    }
}

impl Indexer {
    /// Checks `inputs`, and plans runs on any inputs that have their heads and lengths.
    pub fn plan(&self, inputs: &Inputs<'_>) -> Result<Plan> {
        self.check()?;
        let problem = Problem::check(self, inputs)?;
        Plan::new(self, problem.heads, &problem.lengths)
    }

    /// Plans before there is any data, as CANN's Metadata operator does.
    ///
    /// Of `lengths` it reads only `cu_seqlens_*`, `seqused_*` and `cmp_residual_k`.
    pub fn plan_from_sizes(&self, sizes: Sizes, lengths: &Inputs<'_>) -> Result<Plan> {
        self.check()?;
        Plan::new(self, sizes.heads, &Lengths::from_sizes(self, sizes, lengths)?)
    }

    /// Plans, makes a workspace and the outputs, and runs.
    pub fn select(&self, inputs: &Inputs<'_>) -> Result<Selection> {
        self.check()?;
        let problem = Problem::check(self, inputs)?;
        let plan = Plan::new(self, problem.heads, &problem.lengths)?;
        let mut selection = Selection::zeroed(self, &problem)?;
        let Selection { indices, values, .. } = &mut selection;
        plan.run(inputs, &mut Workspace::new(&plan)?, indices, values.as_deref_mut())?;
        Ok(selection)
    }
}

impl Plan {
    /// The memory of a [`Workspace`] for this plan. It does not depend on the number of keys.
    pub fn workspace_bytes(&self) -> usize {
        self.needs().bytes()
    }

    /// Writes each query's best keys to `indices`, and their scores to `values`.
    ///
    /// Both have `topk` elements for each query token, used or not. Pass `values` exactly when
    /// [`Indexer::return_value`] is set. A run that succeeds allocates nothing, and one that fails
    /// writes nothing.
    pub fn run(
        &self,
        inputs: &Inputs<'_>,
        workspace: &mut Workspace,
        indices: &mut [i32],
        values: Option<&mut [bf16]>,
    ) -> Result<()> {
        let problem = Problem::check(&self.indexer, inputs)?;
        self.check_made_for(&problem)?;
        require!(
            workspace.fits(self),
            Plan,
            "workspace",
            "was made for a smaller plan; call Workspace::reserve with this one"
        );
        let outputs = Outputs::check(&self.indexer, problem.rows(), indices, values)?;
        run::run(self, &problem, workspace, outputs);
        Ok(())
    }
}

fn zeroed<T: Clone + Default>(name: &str, len: usize) -> Result<Vec<T>> {
    let mut items = try_with_capacity(name, len)?;
    items.resize(len, T::default());
    Ok(items)
}
