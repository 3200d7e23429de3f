//! `kubeveil pending` and `kubeveil initialize`. Both work on the apiserver and on a proxy alike.

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use kubeveil_filters::initializers::PendingObject;

use super::{print, table};
use crate::controllers::ControllerError;
use crate::controllers::initializers::{ObjectRef, amend, complete, list_hidden};
use crate::upstream::{Discovered, KubeconfigArgs, Upstream};

#[derive(clap::Args)]
pub struct PendingArgs {
    /// Only these resources, each as plural or plural.group [default: all]
    #[arg(value_name = "RESOURCE")]
    resources: Vec<String>,
    /// Only this namespace [default: all]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    #[command(flatten)]
    upstream: KubeconfigArgs,
}

#[derive(clap::Args)]
pub struct InitializeArgs {
    /// The object's resource, as plural or plural.group
    resource: String,
    /// The object's name
    name: String,
    /// The object's namespace [default: that of the context]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Complete this initializer [default: the one whose turn it is]
    #[arg(long, value_name = "NAME", group = "action")]
    initializer: Option<String>,
    /// Complete all initializers, which releases the object
    #[arg(long, group = "action")]
    all: bool,
    /// Refuse the object with this message; a running proxy then deletes it
    #[arg(long, value_name = "MESSAGE", group = "action")]
    fail: Option<String>,
    #[command(flatten)]
    upstream: KubeconfigArgs,
}

/// Any name that kubectl takes will do, if only one resource has it.
fn find<'a>(served: &'a [Discovered], name: &str) -> anyhow::Result<&'a Discovered> {
    let name = name.to_ascii_lowercase();
    if let Some(exact) = served.iter().find(|it| it.resource.name() == name) {
        return Ok(exact);
    }
    let alike: Vec<_> = served.iter().filter(|it| it.answers_to(&name)).collect();
    let names: Vec<_> = alike.iter().map(|it| it.resource.name()).collect();
    match alike[..] {
        [only] => Ok(only),
        [] => bail!("the server has no resource {name:?}; write plural or plural.group"),
        _ => bail!("{name:?} could be any of {}", names.join(", ")),
    }
}

pub async fn pending(args: PendingArgs) -> anyhow::Result<()> {
    let upstream = Upstream::new(&args.upstream).await?;
    let (served, mut failures) = upstream.watchable(|_| true).await?;
    let mut chosen = Vec::from_iter(&served);
    if !args.resources.is_empty() {
        let named = args.resources.iter().map(|name| find(&served, name));
        chosen = named.collect::<Result<_, _>>()?;
        failures.clear();
    }
    let namespace = args.namespace.as_deref().unwrap_or("");
    let (mut rows, mut refused, mut answered) = (Vec::new(), 0, 0);
    for Discovered { resource, .. } in chosen
        .into_iter()
        .filter(|it| it.is_namespaced || namespace.is_empty())
    {
        let listed = list_hidden(&upstream, resource, namespace, |object, waiting| {
            rows.push(row(ObjectRef::of(resource, object), &waiting));
        });
        match listed.await {
            Ok(()) => answered += 1,
            // Few users may list everything, and they asked for no resource in particular.
            Err(ControllerError::Upstream(error))
                if error.code() == Some(403) && args.resources.is_empty() =>
            {
                refused += 1
            }
            Err(error) => failures.push(format!("{}: {error}", resource.name())),
        }
    }
    let hint = if namespace.is_empty() {
        " across namespaces; try --namespace"
    } else {
        " there"
    };
    ensure!(
        answered > 0 || refused == 0,
        "you may list no resource{hint}"
    );
    if refused > 0 {
        eprintln!("Skipped {refused} resources that you may not list{hint}.");
    }
    if !rows.is_empty() {
        rows.insert(
            0,
            "NAMESPACE\tRESOURCE\tNAME\tSINCE\tWAITING FOR".to_owned(),
        );
        print(table(rows)?)?;
    } else if failures.is_empty() {
        eprintln!("No object is pending.");
    }
    ensure!(
        failures.is_empty(),
        "cannot list\n  {}",
        failures.join("\n  ")
    );
    Ok(())
}

fn row(object_ref: ObjectRef<'_>, waiting: &PendingObject) -> String {
    [
        super::report::printable(object_ref.namespace),
        object_ref.resource.name().to_owned(),
        object_ref.name.to_owned(),
        format!("{:.0}", waiting.since),
        match waiting.marks.refusal() {
            Some(status) => format!("deletion, refused with {:?}", status.message),
            None => waiting.marks.pending.join(",").escape_debug().to_string(),
        },
    ]
    .join("\t")
}

pub async fn initialize(args: InitializeArgs) -> anyhow::Result<()> {
    let upstream = Upstream::new(&args.upstream).await?;
    let (served, _) = upstream.watchable(|_| true).await?;
    let found = find(&served, &args.resource)?;
    let namespace = args
        .namespace
        .as_ref()
        .unwrap_or(&upstream.default_namespace);
    let object_ref = ObjectRef {
        resource: &found.resource,
        namespace: if found.is_namespaced { namespace } else { "" },
        name: &args.name,
    };
    ensure!(!args.name.is_empty(), "the object's name is empty");
    let mut object = format!("{} {:?}", found.resource.name(), args.name);
    if found.is_namespaced {
        object += &format!(" in the namespace {namespace}");
    }
    let read = object_ref.read(&upstream).await?;
    let (_, PendingObject { marks, .. }) =
        read.with_context(|| format!("{object} is not pending, or does not exist"))?;
    if let Some(status) = marks.refusal() {
        bail!("{object} was refused, and waits to be deleted: {status}");
    }

    let changed = match (
        &args.fail,
        args.initializer.as_ref().or(marks.pending.first()),
    ) {
        (Some(message), _) => {
            ensure!(
                !message.trim().is_empty(),
                "--fail needs a message for the object's creator"
            );
            amend(&upstream, object_ref, |it| Some(it.failed(message.clone()))).await
        }
        (None, Some(name)) if !args.all => {
            let list = marks.pending.join(", ");
            ensure!(
                marks.pending.contains(name),
                "{object} does not wait for {name}, but for {list}"
            );
            complete(&upstream, object_ref, name).await
        }
        (None, _) => {
            amend(&upstream, object_ref, |it| {
                Some(it.with_pending(Vec::new(), Timestamp::now()))
            })
            .await
        }
    };
    let state = match changed? {
        None => bail!("{object} was initialized or deleted meanwhile"),
        Some(marks) if marks.failure.is_some() => "is refused".to_owned(),
        Some(marks) if marks.hide() => format!("still waits for {}", marks.pending.join(", ")),
        Some(_) => "is released".to_owned(),
    };
    Ok(print(format!("{object} {state}\n"))?)
}
