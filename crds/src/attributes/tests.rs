use pbs_syntax::qmgr::{Command, Statement, Verb, statements};
use serde_json::{Value, json};

use super::*;

/// Runs a script's commands on one object.
fn edited(mut spec: Value, script: &str) -> Result<Value, String> {
    for (_, text) in statements(script) {
        let Ok(Statement::Command(Command {
            verb: Verb::Set | Verb::Unset, kind, settings, ..
        })) = text.parse()
        else {
            panic!("{text}")
        };
        spec = edit(kind, &spec, &settings).map_err(|refusal| refusal.detail)?;
    }
    Ok(spec)
}

fn queue(script: &str) -> Result<Value, String> {
    edited(new_spec(Kind::Queue), script)
}

fn server(script: &str) -> Result<Value, String> {
    edited(new_spec(Kind::Server), script)
}

fn leaves(schema: &Value, path: &str, found: &mut Vec<String>) {
    let inner = |step: &str| format!("{path}.{step}").trim_start_matches('.').to_owned();
    match (schema["properties"].as_object(), schema.get("additionalProperties")) {
        (Some(fields), _) => {
            fields.iter().for_each(|(name, field)| leaves(field, &inner(name), found))
        }
        (_, Some(entry)) => leaves(entry, &inner("*"), found),
        _ => found.push(path.to_owned()),
    }
}

#[test]
fn every_field_has_one_attribute_and_every_attribute_a_field() {
    for kind in Kind::ALL {
        let mut fields = Vec::new();
        leaves(values::spec_schema(kind), "", &mut fields);
        // Templates name scripts that run as root, so they are set only through Kubernetes.
        fields.retain(|field| field != "nodeTemplates");
        let path =
            |(_, support)| if let Support::Field(path, _) = support { Some(path) } else { None };
        let mut paths: Vec<_> = table::rows(kind).filter_map(path).collect();
        fields.sort();
        paths.sort();
        assert_eq!(paths, fields, "add each new field of a {kind} to table.rs");
        assert!(table::rows(kind).all(|(name, _)| is_known(kind, name)));
    }
}

#[test]
fn values_are_read_added_to_and_unset() {
    let script = "s q q queue_type=R, priority=5; s q q Priority -= 7, ENABLED = y, started = T
        s q q resources_max.WallTime = 1:00:00; s q q resources_max.walltime += 1800
        s q q resources_max.mem = 4gb, resources_max.mem -= 1gb, max_cores += 64
        s q q route_destinations = a,b,c; s q q route_destinations -= b; s q q route_destinations += a
        s q q resources_default.neednodes = ib:big, disallowed_types = Interactive
        s q q max_running = 3; u q q max_running, started";
    let wanted = json!({
        "queueType": "route", "priority": -2, "enabled": true, "started": false, "maxCores": 64,
        "resourcesMax": {"walltime": "01:30:00", "mem": "3gb"}, "routeDestinations": ["a", "c"],
        "needNodes": ["ib", "big"], "disallowedTypes": ["interactive"],
    });
    assert_eq!(queue(script), Ok(wanted));
    let shares =
        server("s s user_share.Ann.Lee = 12.5, group_max_cores.x = 4; u s group_max_cores.x");
    assert_eq!(shares.unwrap()["policy"], json!({"users": {"Ann.Lee": {"share": 12.5}}}));
}

#[test]
fn refusals_name_the_attribute_and_the_reason() {
    for (result, words) in [
        (server("s s log_events = 511"), "log_events has no equivalent in kube-pbs: logs go"),
        (server("s s node_pack = false"), "node_pack is always True"),
        (server("s s total_jobs = 1"), "only reported"),
        (server("s s node_templates = x"), "a server has no attribute node_templates"),
        (server("s s kill_delay = 9999"), "from 0 to 3600"),
        (server("s s kill_delay -= 1"), "from 0 to 3600"),
        (server("s s user_share.ann = NaN"), "not a number"),
        (server("s s server_name = 1x"), "does not have the form"),
        (server("s s managers = *@login1"), "write USER or USER@HOST"),
        (server("s s submit_hosts = *.lab"), "a name alone"),
        (server("s s acl_roots = root@login1"), "a name alone"),
        (server("s s managers = ann@login1; s s managers -= ann"), "not in the list: ann@login1"),
        (server("s s mail_from = adm"), "mail_relay = smtp://HOST"),
        (queue("s q q acl_groups = -staff"), "a name alone"),
        (queue("s q q resources_max.walltime = soon"), "not a length of time"),
        (queue("s q q resources_max.walltime = 0"), "leave it out"),
        (queue("s q q resources_max = 1"), "write resources_max.NAME"),
        (queue("s q q resources_default.ncpus=1, resources_default.nodes=1"), "may not mix"),
        (queue("s q q queue_type = x"), "not one of execution, route"),
        (edited(json!({}), "s n n state = down"), "for the node to report"),
    ] {
        assert!(result.as_ref().is_err_and(|detail| detail.contains(words)), "{words}: {result:?}");
    }
    assert_eq!(server("s s mom_job_sync = t, mail_domain = never"), Ok(new_spec(Kind::Server)));
}

#[test]
fn editing_a_list_never_moves_its_switch() {
    let admits = |spec: Result<Value, String>, user| {
        let spec: crate::PbsQueueSpec = serde_json::from_value(spec.unwrap()).unwrap();
        Acl::new(&spec.acl_users, spec.acl_user_enable).admits_user(user, Some("login1"))
    };
    assert!(admits(queue("s q q acl_users = ann"), "bob"));
    assert!(!admits(queue("s q q acl_users = ann; s q q acl_user_enable = 1"), "bob"));
    assert!(!admits(queue("s q q acl_user_enable = 1; s q q acl_users = ann"), "bob"));
    assert!(admits(
        queue("s q q acl_user_enable = 1, acl_users = ann; u q q acl_user_enable"),
        "bob"
    ));

    let manifest = || json!({"enabled": true, "started": true, "aclUsers": ["ann"]});
    assert!(!admits(edited(manifest(), "s q q acl_users += cy"), "bob"));
    assert!(!admits(edited(manifest(), "s q q acl_users -= ann"), "bob"));
    assert!(!admits(edited(manifest(), "u q q acl_users"), "bob"));
    assert!(edited(manifest(), "s q q acl_users += -eve; s q q acl_users -= ann").is_err());
}

#[test]
fn entries_with_hosts_grant_no_more_than_they_say() {
    let list = |text: &str| text.split(',').map(String::from).collect::<Vec<_>>();
    for (entries, host, is_admitted) in [
        ("ann@login1", Some("login1"), true),
        ("ann@login1", Some("login2"), false),
        ("ann@login1", Some("login1.elsewhere"), false),
        ("ann@login1", None, false),
        ("ann@*.lab", Some("a.lab"), true),
        ("ann@*.lab", Some("a.lab.elsewhere"), false),
        ("ann@*", None, true),
        ("bob@*", Some("login1"), false),
        ("-bob", None, true),
        ("+,-ann@login1.lab", Some("login1"), false),
        ("+,-ann@login1", Some("login2"), true),
    ] {
        let entries = list(entries);
        assert_eq!(
            Acl::new(&entries, None).admits_user("ann", host),
            is_admitted,
            "{entries:?} {host:?}"
        );
    }
    assert!(names_user(&list("bob,ann@login1"), "ann", "login1"));
    assert!(!names_user(&list("+,-bob,ann@login2"), "ann", "login1"));
}

#[test]
fn a_refused_group_keeps_out_its_members_and_nobody_else() {
    for (acl, own, is_admitted) in [
        ("", "", true),
        ("y", "", false),
        ("-x", "", true),
        ("-x", "x", false),
        ("-x y", "y", true),
        ("-x y", "x y", false),
        ("-x y", "", false),
        ("-x +", "", true),
    ] {
        let entries: Vec<_> = acl.split_whitespace().map(str::to_owned).collect();
        let groups: Vec<_> = own.split_whitespace().collect();
        assert_eq!(Acl::new(&entries, None).admits_member(&groups), is_admitted, "{acl} for {own}");
    }
}

#[test]
fn what_is_printed_changes_nothing_and_rebuilds_the_spec() {
    let queue = json!({
        "enabled": true, "started": false, "priority": 0, "aclUsers": ["ann", "-bob"],
        "resourcesMax": {"walltime": "3600", "mem": "16Gi"}, "needNodes": ["ib", "big"],
    });
    let server = json!({
        "scheduling": true, "queryOtherJobs": false, "comment": "a \"b\"; #c", "aclHosts": ["n1"],
        "mail": {"relay": "smtp://mail", "domain": "lab"}, "policy": {"users": {"ann": {"share": 5.0}}},
    });
    for (kind, spec) in [(Kind::Queue, queue), (Kind::Server, server)] {
        let settings = print(kind, &spec);
        assert_eq!(edit(kind, &spec, &settings), Ok(spec.clone()));
        let rebuilt = edit(kind, &new_spec(kind), &settings).unwrap();
        assert_eq!(print(kind, &rebuilt), settings);
    }
    let planted = json!({"resourcesDefault": {"x = 1; set server managers += eve": "1"}});
    assert!(!format!("{:?}", print(Kind::Queue, &planted)).contains("eve"));
}
