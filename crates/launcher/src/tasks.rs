//! The task registry: maps `MODEL.TASK` to a task's constructor.

use anyhow::{Result, bail};
use baton_config::{Config, Task};
use baton_models::Builder;
use baton_trainer::TaskFactory;
use burn::tensor::Device;

/// Builds the built-in task that `MODEL.TASK` selects. Fails for `custom`.
pub fn build_builtin_task(
    config: &Config,
    builder: Builder,
    device: &Device,
) -> Result<Box<dyn baton_trainer::Task>> {
    TaskRegistry::default().get_factory(config)(config, builder, device)
}

/// The built-in tasks, and the tasks that a user's program defines or extends.
#[derive(Clone, Copy, Default)]
pub struct TaskRegistry {
    pub custom: Option<TaskFactory<'static>>,
    pub extended_hmr: Option<TaskFactory<'static>>,
}

impl TaskRegistry {
    /// The factory of `config`'s task, if a user's program defines or extends that task.
    pub fn find_user_factory(self, config: &Config) -> Option<TaskFactory<'static>> {
        match config.model.task {
            Task::Hmr => self.extended_hmr,
            Task::Custom => self.custom,
            _ => None,
        }
    }

    pub fn get_factory(self, config: &Config) -> TaskFactory<'static> {
        match config.model.task {
            Task::Hmr => self.extended_hmr.unwrap_or(&baton_hmr::build),
            Task::Classify => &baton_classify::build,
            Task::Detect => &baton_detect::build,
            Task::Custom => self.custom.unwrap_or(&|config, _, _| {
                bail!("{}: MODEL.TASK is custom, which only the program that defines the task can run", config.source())
            }),
        }
    }
}
