//! The language as a whole: real scripts, requests, refusals and seeded properties.

#![allow(clippy::unwrap_used)]

use std::{fs, path::Path};

use pbs_syntax::*;
use proptest::{prelude::*, test_runner::RngSeed};

fn read(script: &str) -> Result<(JobOptions, Terms, Vec<String>), Refusal> {
    let mut warnings = Vec::new();
    let options = JobOptions { script: Some(script.into()), ..Default::default() };
    let options = options.with_directives(&mut warnings)?;
    let terms = options.validate(&mut warnings)?;
    Ok((options, terms, warnings))
}

fn request(list: &str) -> Request {
    Request::parse(&list.into(), &mut Vec::new()).unwrap()
}

/// Each chunk as `count x cores`, then what else it asks for.
fn shape(request: &Request) -> String {
    let describe = |chunk: &Chunk| {
        let mut words = vec![format!("{}x{}", chunk.count, chunk.cores)];
        words.extend(chunk.memory.map(|size| size.to_string()));
        words.extend((chunk.gpus > 0).then(|| format!("{}gpu", chunk.gpus)));
        words.extend((chunk.ranks != chunk.cores).then(|| format!("{}ranks", chunk.ranks)));
        words.extend(chunk.names.clone());
        words.extend(chunk.own_node.then(|| "apart".into()));
        words.join(" ")
    };
    request.chunks.iter().map(describe).collect::<Vec<_>>().join(" + ")
}

#[test]
fn every_sample_script_parses_to_its_expected_values() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/job-scripts");
    let table = fs::read_to_string(folder.join("expected.tsv")).unwrap();
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|row| row.split('\t').collect()).collect();
    assert_eq!(rows.len(), 40);
    for row in rows {
        let file = row[0];
        let result = read(&fs::read_to_string(folder.join(file)).unwrap());
        assert_eq!(result.is_ok(), row[1] == "yes", "{file}: {result:?}");
        let Ok((options, terms, _)) = result else { continue };

        let asks = |name: &&str| options.resources.contains_key(*name);
        let chunks = &terms.request.chunks;
        let cores = match ["nodes", "select", "ncpus", "procs"].into_iter().find(asks) {
            None => None,
            Some("procs") => Some(format!("procs={}", terms.request.cores())),
            Some(_) => {
                let each: Vec<_> =
                    chunks.iter().map(|c| format!("{}x{}", c.count, c.cores)).collect();
                Some(each.join("+"))
            }
        };
        let memory = match options.resources.value("mem") {
            Some(mem) => Some(mem.parse::<Size>().unwrap()),
            None => chunks.iter().find_map(|chunk| chunk.memory).filter(|_| asks(&"select")),
        };
        let found = [
            options.job_name.clone().or(Some(file.into())),
            options.queue.clone(),
            cores,
            terms.request.limits.walltime.map(|time| time.0.to_string()),
            memory.map(|size| size.0.to_string()),
            terms.array.map(|array| array.indices.len().to_string()),
        ];
        assert_eq!(found.map(|value| value.unwrap_or("-".into())), row[2..8], "{file}");
    }
}

#[test]
fn every_way_of_asking_becomes_chunks() {
    for (list, expected) in [
        ("", "1x1"),
        ("nodes=4", "4x1 apart"),
        ("nodes=2:ppn=8:gpus=1:ib", "2x8 1gpu ib apart"),
        ("nodes=n01:ppn=4+n02", "1x4 n01 apart + 1x1 n02 apart"),
        ("nodes=2+1:big#ib", "2x1 ib apart + 1x1 big ib apart"),
        ("nodes=1:gpus=2:exclusive_process:a100", "1x1 2gpu a100 apart"),
        ("nodes=1:ncpus=4:mem=8gb", "1x4 8gb apart"),
        ("nodes=2:ppn=4,mem=8gb", "2x4 4gb apart"),
        ("nodes=2:ppn=4,mem=8gb,pmem=2gb", "2x4 8gb apart"),
        ("nodes=1,vmem=3gb", "1x1 3gb apart"),
        ("nodes=1:ppn=2,procs=3", "1x2 apart + 3x1"),
        ("ncpus=4,gpus=2,feature=fast:ib", "1x4 2gpu fast ib"),
        ("select=2:ncpus=8:mem=1.5gb", "2x8 1536mb 1ranks"),
        ("select=ncpus=2:mpiprocs=2:host=n1+3,place=scatter", "1x2 n1 apart + 3x1 apart"),
    ] {
        assert_eq!(shape(&request(list)), expected, "{list}");
    }
    assert!(request("place=pack:excl").exclusive && request("naccesspolicy=SINGLEJOB").exclusive);
}

#[test]
fn a_task_that_wants_a_whole_node_gets_one_of_its_own() {
    for (tasks, expected, is_exclusive) in [
        ("tasks=2:lprocs=4:place=core", "2x4", false),
        ("tasks=2:lprocs=4:place=node", "2x4 apart", true),
        ("tasks=2:lprocs=all", "2x1 apart", true),
    ] {
        let (_, terms, warnings) = read(&format!("#PBS -L {tasks}\ntrue\n")).unwrap();
        assert_eq!(shape(&terms.request), expected, "{tasks}");
        assert_eq!(terms.request.exclusive, is_exclusive, "{tasks}");
        assert_eq!(warnings.len(), usize::from(tasks.ends_with("all")), "{tasks}: {warnings:?}");
    }
}

#[test]
fn refusals_name_the_value_and_the_fix() {
    let refusals = [
        "-l mem=4qb",
        "-l mem=4000",
        "-l walltime=1h",
        "-l waltime=60",
        "-l nodes=1,ppn=4",
        "-l nodes=0",
        "-l nodes=1:ppn=two",
        "-l nodes=1:walltime=60",
        "-l nodes=1,ncpus=2",
        "-l select=1:ncpu=2",
        "-l place=near",
        "-t 5-1",
        "-t 0-100000",
        "-t 1-5%0",
        "-j both",
        "-p 5000",
        "-S bash",
        "-W depend=beside:3",
        "-W stagein=a:b",
        "-W pwd=x",
        "-v =1",
        "-N 'open",
        "–l nodes=2",
        "-D /jail",
        "-a 2500",
        "-Z",
    ]
    .map(|options| {
        let refusal = read(&format!("#PBS {options}\ntrue\n")).unwrap_err();
        format!("{options}\n    exit {}: {}\n", refusal.code.exit_code(), refusal.torque_text())
    });
    insta::assert_snapshot!(refusals.concat());
}

#[test]
fn what_has_no_effect_is_warned_of() {
    let script = "#PBS -l qos=high,select=1:arch=x86 -c s stray\n#PBS -V\nset -e\n#PBS -q late\n";
    insta::assert_snapshot!(read(script).unwrap().2.join("\n"), @r#"
    -c s: no checkpoints are taken
    line 1: "stray" belongs to no option and has no effect
    line 4: #PBS lines after the first command (line 3) have no effect
    -V has no effect in a manifest; use spec.env
    resource qos=high is stored but has no effect
    resource arch=x86 is stored but has no effect
    "#);
}

#[test]
fn a_script_as_people_save_it_reads_like_a_clean_one() {
    let clean = read("#PBS -N café -l nodes=2,mem=1gb\ntrue\n").unwrap();
    for script in [
        "\u{feff}#PBS -N café -l nodes=2,mem=1gb\r\ntrue\r\n",
        "\n  #PBS\t-N café # don't use -q big\n#PBS-l nodes=2, MEM=1gb\ntrue",
        "#PBS -N\u{a0}café \\\n  -l nodes=2,\\\nmem=1gb\ntrue\n",
    ] {
        let (options, terms, warnings) = read(script).unwrap();
        assert!(!options.script.unwrap().contains(['\r', '\u{feff}']));
        assert_eq!(
            (options.job_name, terms, warnings),
            (clean.0.job_name.clone(), clean.1.clone(), vec![])
        );
    }
}

#[test]
fn the_command_line_beats_directives_and_lists_add_up() {
    let words = "-l select=2 -v A=1,B='x,y' -W depend=afterok:1 job.sh -N cli";
    let mut args = QsubArgs::from_command_line(words.split(' ').map(Into::into).collect()).unwrap();
    let script = "#PBS -N file -l nodes=4,walltime=60 -v A=0,C=3 -W depend=afterany:2";
    args.fill_from(QsubArgs::from_script(script, None).unwrap());
    let options = args.options;
    assert_eq!(
        (args.script_path.unwrap(), options.job_name.unwrap()),
        ("job.sh".into(), "cli".into())
    );
    assert_eq!(options.resources, "select=2,walltime=60".into());
    assert_eq!(
        options.env.values().map(|value| value.0.as_str()).collect::<Vec<_>>(),
        ["1", "x,y", "3"]
    );
    assert_eq!(options.depend.unwrap(), "afterok:1,afterany:2");
}

#[test]
fn limits_hold_however_the_request_is_written() {
    let check = |list: &str, most: &str| {
        request(list).check_bounds(
            &list.into(),
            (&ResourceList::default(), &most.into()),
            "queue q",
        )
    };
    assert!(check("nodes=2:ppn=4,walltime=1:00", "procct=8,walltime=60,mem=1gb").is_ok());
    assert!(check("select=3:ncpus=3", "procct=8").is_err());
    assert!(check("select=1:mem=1gb,mem=100mb", "mem=200mb").is_err());
    assert!(check("procs=3,mem=1gb", "nodect=1,mem=1gb").is_ok());
    assert!(check("ncpus=4,pmem=1gb", "mem=3gb").is_err());
    assert!(check("walltime=61", "walltime=1:00").unwrap_err().detail.contains("00:01:01"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 512,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn values_print_and_parse_back(bytes: u64, shift in 0..60u32, seconds in 0..1u64 << 34) {
        let size = Size(bytes << shift);
        prop_assert_eq!(size.to_string().parse(), Ok(size));
        prop_assert_eq!(Duration(seconds).to_string().parse(), Ok(Duration(seconds)));
    }

    #[test]
    fn index_sets_print_and_parse_back(indices in prop::collection::btree_set(0..60u32, 0..40)) {
        let set: IndexSet = indices.iter().copied().collect();
        prop_assert_eq!(set.len(), indices.len() as u64);
        prop_assert_eq!(set.to_string().parse(), Ok(set.clone()));
        prop_assert_eq!(set.compact().parse(), Ok(set));
    }

    #[test]
    fn a_node_request_adds_up(parts in prop::collection::vec((1..50u64, 1..50u64), 1..5)) {
        let texts: Vec<_> = parts.iter().map(|(nodes, ppn)| format!("{nodes}:ppn={ppn}")).collect();
        let cores: u64 = parts.iter().map(|(nodes, ppn)| nodes * ppn).sum();
        prop_assert_eq!(request(&format!("nodes={}", texts.join("+"))).cores(), cores);
    }

    #[test]
    fn any_directive_is_refused_with_a_reason_or_reads_the_same_twice(
        line in "( -[lLtvWNjkF] ?(nodes=|select=|mem=|ppn=|tasks=|depend=|afterok|[0-9]{1,11}|[:+#,=%.'\"é\\[\\]-]|gb){1,8}){1,3}",
    ) {
        match read(&format!("#PBS{line}\ntrue\n")) {
            Err(refusal) => prop_assert!(!refusal.detail.is_empty()),
            // The operator reads the directives of a job that `qsub` has read before.
            Ok((options, ..)) => prop_assert_eq!(options.clone().with_directives(&mut Vec::new()), Ok(options)),
        }
    }
}

#[test]
fn what_would_swell_in_memory_or_in_etcd_is_refused() {
    let many = |part: &str, count| vec![part; count].join("");
    for options in [
        format!("-l nodes={}1", many("1+", 5000)),
        format!("-l nodes=2{}", many("#a", 17)),
        format!("-l feature={}a", many("a:", 17)),
    ] {
        assert!(
            read(&format!("#PBS {options}\ntrue")).unwrap_err().detail.contains("the limit is")
        );
    }
    let options = JobOptions {
        script: Some("true".into()),
        directive_prefix: Some(many("#", 300_000)),
        ..Default::default()
    };
    assert!(options.validate(&mut Vec::new()).unwrap_err().detail.contains("256 KiB"));
}
