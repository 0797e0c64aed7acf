import csv
import functools
import gzip
import http.server
import itertools
import json
import threading
import zipfile
from dataclasses import replace

import job_runner
import model_fixtures
import pytest
import torch

import amcn
from amcn import Edges
from benchmarks import amcn_tuning
from demos.amcn import counties, county_files, discovery, methods
from demos.amcn import main as command
from demos.amcn.main import Options

N = 12


def make_random_edges(count=30):
    """Node 0 has no neighbor."""
    return amcn.merge_edges(
        [Edges(torch.randint(1, N, (count,)), torch.randint(N, (count,)), torch.rand(count) + 0.1)],
        N,
    )


def to_dense(edges):
    return torch.zeros(N, N).index_put((edges.node, edges.neighbour), edges.weight)


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_layer_is_a_plain_loop_over_nodes_and_kinds():
    torch.manual_seed(0)
    kinds = {"a": make_random_edges(), "b": make_random_edges(5), "none": make_random_edges(0)}
    layer, h = amcn.AmcnLayer(amcn.MultiGraph(kinds, N), 8), torch.randn(N, 8, requires_grad=True)
    for parameter in layer.parameters():
        parameter.data.normal_()
    expected = layer.own(h)
    for i in range(1, N):
        messages, scores = [], []
        for r, weights in enumerate(map(to_dense, kinds.values())):
            if total := weights[i].sum():
                volume = (total / weights.sum(1).mean()).log1p() * layer.volume_weights[r, 0]
                messages.append(
                    (weights[i] / total @ h @ layer.weights[r] + volume + layer.biases[r, 0]).relu()
                )
                scores.append(
                    layer.score(
                        (layer.query(h[i]) + layer.key(messages[-1]) + layer.kind[r, 0]).tanh()
                    )
                )
        if messages:
            expected[i] += torch.cat(scores).softmax(0) @ torch.stack(messages)
    assert_same_with_gradients(layer(h), expected, [h, *layer.parameters()])
    attention = amcn.mean_attention(layer)
    assert attention["none"] == 0 and sum(attention.values()) == pytest.approx(1)


def test_the_baselines_are_their_dense_formulas():
    torch.manual_seed(0)
    edges, h = make_random_edges(), torch.randn(N, 4, requires_grad=True)
    linked = to_dense(edges) + torch.eye(N)
    gcn, gat, scale = amcn.GcnLayer(edges, N, 4), amcn.GatLayer(edges, N, 4), linked.sum(1).rsqrt()
    assert_same_with_gradients(
        gcn(h), gcn.own(h) + gcn.linear(scale[:, None] * linked * scale @ h), [h]
    )
    node_scores, neighbor_scores = gat.score(gat.linear(h)).T
    scores = (
        torch.nn.functional.leaky_relu(node_scores[:, None] + neighbor_scores, 0.2) + linked.log()
    )
    assert_same_with_gradients(gat(h), gat.own(h) + scores.softmax(1) @ gat.linear(h), [h])


@pytest.mark.parametrize("seed", range(5))
def test_discovery_picks_the_likeliest_two_step_non_neighbors(seed):
    torch.manual_seed(seed)
    kinds = [make_random_edges(20), make_random_edges(20)]
    weights = to_dense(kinds[0]) + to_dense(kinds[1])
    step = (weights / weights.sum(1, keepdim=True)).nan_to_num()
    scores = step @ step * (weights + torch.eye(N) == 0)
    best = scores.topk(2)
    expected = torch.zeros(N, N).scatter(1, best.indices, best.values)
    torch.testing.assert_close(to_dense(amcn.discover(kinds, N, 2)), expected)


def test_discovery_across_blocks_follows_only_the_heaviest_edges():
    torch.manual_seed(0)
    weights = torch.rand(300, 300) * (torch.rand(300, 300) < 0.05)
    node, neighbor = weights.nonzero().T
    top = (weights / weights.sum(1, keepdim=True)).topk(4)
    step = torch.zeros(300, 300).scatter(1, top.indices, top.values)
    best = (step @ step * (weights + torch.eye(300) == 0)).topk(3)
    actual = amcn.discover([Edges(node, neighbor, weights[node, neighbor])], 300, 3, fan_out=4)
    torch.testing.assert_close(
        torch.zeros(300, 300).index_put(actual[:2], actual.weight),
        torch.zeros(300, 300).scatter(1, best.indices, best.values),
    )


def test_label_features_are_weighted_means_of_visible_labels():
    torch.manual_seed(0)
    edges, y, is_visible = make_random_edges(), torch.randn(N), torch.arange(N) % 2 == 0
    graph, visible = amcn.MultiGraph({"a": edges}, N), is_visible.nonzero()[:, 0]
    actual = amcn.compute_label_features(graph, y.where(is_visible, torch.nan), visible)
    weights = to_dense(edges) * is_visible
    means, shares = weights @ y / weights.sum(1), weights.sum(1) / to_dense(edges).sum(1)
    expected = torch.stack([y * is_visible, is_visible, means, shares], 1).nan_to_num()
    torch.testing.assert_close(actual, expected)


def test_no_loss_or_prediction_uses_a_label_of_its_own_group():
    """With random labels that are equal within a group, only such a leak could predict them."""
    torch.manual_seed(0)
    nodes, settings = torch.arange(400), amcn.Settings(layers=0, epochs=60, lr=0.05)
    groups, train, validation = nodes // 2, nodes[:300], nodes[300:]
    graph = amcn.MultiGraph({"twin": Edges(nodes, nodes ^ 1, torch.ones(400))}, 400)
    x, y, inputs = torch.zeros(400, 1), torch.randn(200)[groups], []
    model = amcn.network(5, None, settings)

    def record_loss_inputs(module, arguments, output):
        if module.training:
            output.register_hook(lambda grad: inputs.append(arguments[0][grad[:, 0] != 0]))

    model.register_forward_hook(record_loss_inputs)
    predictions = amcn.fit(model, x, y, train, validation, settings, graph, groups)
    assert len(torch.cat(inputs)) > 5000 and not torch.cat(inputs).any()
    assert predictions.std() < 1e-5


def test_attention_selects_the_informative_kind_under_weight_decay():
    torch.manual_seed(0)
    nodes, x = torch.arange(300), torch.randn(300, 2)
    kinds = {name: Edges(nodes, torch.randperm(300), torch.ones(300)) for name in "abcd"}
    graph, y = amcn.MultiGraph(kinds, 300), x[kinds["c"].neighbour, 0]
    settings = amcn.Settings(layers=1, weight_decay=0.1, epochs=100)
    model = amcn.network(2, lambda width: amcn.AmcnLayer(graph, width), settings)
    amcn.fit(model, x, y, nodes[:200], nodes[200:], settings)
    assert amcn.mean_attention(model)["c"] > 0.8


def test_tuning_scores_no_county_that_a_seed_tests_on():
    data = counties.generate_counties(0, 100)
    train, validation = amcn_tuning.split_for_tuning(data, range(3))
    assert len(validation) >= 10 and not torch.isin(validation, train).any()
    for seed, by_state in itertools.product(range(3), (False, True)):
        assert not torch.isin(validation, methods.split_counties(data, by_state, seed)[2]).any()


def test_counties_without_coordinates_get_no_distance_edges():
    data = counties.generate_counties(0, 20)
    data.coordinates[:3] = torch.tensor([[torch.nan] * 2, [-100.0, 60.0], [-100.0, 61.0]])
    assert counties.compute_distances(data.coordinates)[1, 2] == pytest.approx(111.2, abs=0.1)
    kinds = counties.build_extra_kinds(data)
    for edges in kinds["nearby"], kinds["nearby and similar"]:
        assert edges.node.min() == edges.neighbour.min() == 1
        assert (edges.node != edges.neighbour).all()


ADJACENCY = (
    '"Doña Ana, NM"\t35013\t"Doña Ana, NM"\t35013\n\t\t"Shannon, SD"\t46113\n'
    '"Autauga, AL"\t01001\t"Doña Ana, NM"\t35013\n'
)


@pytest.mark.parametrize(
    "data",
    [
        ADJACENCY.encode("latin-1"),
        ADJACENCY.replace("\n", "\r\n").replace("\t0", "\t").encode("utf-8-sig"),
        b"County Name|County GEOID|Neighbor Name|Neighbor GEOID|Length\n"
        b"A|35013|B|46102|1.5\nA|35013|C|01001|2.5\nIsland|15001|||\n",
    ],
)
def test_adjacency_layouts_give_the_same_pairs(tmp_path, data):
    (tmp_path / "borders.txt").write_bytes(data)
    expected = [(1001, 35013), (35013, 1001), (35013, 46102), (46102, 35013)]
    assert county_files.read_adjacency(tmp_path / "borders.txt") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no pair"), ("\t\tA\t01001\n", "line 1"), (ADJACENCY + '\t\t"Cut"\t01\n', "line 4")],
)
def test_bad_adjacency_is_refused(tmp_path, text, message):
    (tmp_path / "borders.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        county_files.read_adjacency(tmp_path / "borders.txt")


def test_bad_edges_are_refused():
    for node, weight in (N, 1.0), (-1, 1.0), (0, 0.0), (0, torch.nan):
        with pytest.raises(ValueError, match="roads: nodes must be"):
            amcn.MultiGraph({"roads": Edges(*(torch.tensor([x]) for x in (node, 1, weight)))}, N)


@pytest.mark.parametrize("by_state", [False, True])
def test_test_labels_cannot_influence_training(monkeypatch, by_state):
    monkeypatch.setattr(methods, "SETTINGS", {"amcn": amcn.Settings(epochs=10)})
    data = counties.generate_counties(0, 100)
    train, validation, test = methods.split_counties(data, by_state, 0)
    assert torch.cat([train, validation, test]).sort().values.tolist() == list(range(100))
    states = [{data.codes[i] // 1000 for i in part} for part in (train, test)]
    assert states[0].isdisjoint(states[1]) == by_state

    def predict(method, changed):
        other = replace(
            data, target=data.target.index_add(0, changed, torch.full((len(changed),), 3.0))
        )
        return methods.Models(other, 5, by_state).predict_targets(
            method, other.target, train, validation, 0
        )

    for method in "flow-ridge", "ridge", "amcn":
        expected = predict(method, test[:0])
        assert expected.equal(predict(method, test))
        assert not expected.equal(predict(method, train[:1]))


def test_discovery_beats_random_picks():
    recall = discovery.measure_recall(counties.generate_counties(0, 300), 5, 0)
    assert 3 * recall["random"] < recall["discovery"] <= recall["best possible"]
    assert recall["nearest counties"] < recall["gravity"] <= recall["best possible"]


HEADER = "y2_statefips,y2_countyfips,y1_statefips,y1_countyfips,y1_state,y1_countyname,n1,n2,agi\n"
INFLOW = HEADER + (
    "35,000,96,000,NM,Total Migration,900,1800,9\n"
    "35,013,96,000,NM,Doña Ana Tot Mig,300,600,9\n"
    "35,013,97,003,NM,Different State,-1,-1,-1\n"
    "35,013,35,013,NM,Doña Ana Non-Migrants,7000,15000,9\n"
    "35,013,01,001,AL,Autauga County,25,40,-136\n"
    "35,013,46,113,SD,Shannon County,12,12,9\n"
    "35,013,59,000,DS,Other flows,200,400,9\n"
    "35,013,57,005,FR,Foreign - APO/FPO,30,60,9\n"
)


@pytest.mark.parametrize(
    "data",
    [
        INFLOW.encode("latin-1"),
        INFLOW.replace("\n", "\r\n").encode("utf-8-sig"),
        INFLOW.upper().replace(",0", ",").replace(",", ";").encode(),
        (INFLOW.replace("-1,", "d,").replace("300,", "300.0,") + INFLOW.splitlines()[5]).encode(),
        INFLOW.replace(
            HEADER,
            "State_Code_Dest,County_Code_Dest,State_Code_Origin,County_Code_Origin,State_Abbrv,"
            "County_Name,Return_Num,Exmpt_Num,Aggr_AGI\n",
        ).encode(),
    ],
)
def test_totals_and_suppressed_rows_are_not_edges(data):
    moves = {(1001, 35013): (25, 40, -136), (46102, 35013): (12, 12, 9)}
    totals = {(35013, "all"): (300, 600, 9), (35013, "stayed"): (7000, 15000, 9)}
    assert county_files.read_flows(data) == county_files.Flows("in", moves, totals)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("countyinflow1415.csv", INFLOW.replace("7000", "7.000"), "row 4: n1 is '7.000'"),
        ("countyinflow1415.csv", INFLOW + "35,013,01,001,AL,A,26,40,1", "came before"),
        ("countyinflow1415.csv", INFLOW[:-9], "line 9 has 6 cells"),
        ("countyinflow1415.csv", HEADER, "no flow"),
        ("countyinflow1415.csv.gz", INFLOW, "damaged"),
        ("countyoutflow1415.csv", INFLOW, "columns of an inflow file"),
        ("moves.csv", INFLOW, "its year is read from a name"),
    ],
)
def test_bad_flows_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        county_files.read_years([tmp_path / name], None)


def test_a_point_in_a_bea_value_may_mark_thousands_and_is_refused(tmp_path):
    (tmp_path / "table.csv").write_text("GeoFIPS;LineCode;2012\n1001;3;35.433\n")
    with pytest.raises(ValueError, match="county 01001: 2012 is '35.433'"):
        county_files.read_series(tmp_path / "table.csv", 3, 2012)


def write_workbook(path, rows):
    """Write the smallest .xlsx file that holds `rows` as text."""
    cells = "".join(
        "<row>" + "".join(f'<c t="str"><v>{cell}</v></c>' for cell in row) + "</row>"
        for row in rows
    )
    relationship = '<Relationships><Relationship Id="r" Type="{}" Target="{}"/></Relationships>'
    schema = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "_rels/.rels", relationship.format(f"{schema}/officeDocument", "xl/workbook.xml")
        )
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{schema}"><sheets><sheet name="a" r:id="r"/></sheets></workbook>',
        )
        archive.writestr(
            "xl/_rels/workbook.xml.rels",
            relationship.format(f"{schema}/worksheet", "worksheets/a.xml"),
        )
        archive.writestr(
            "xl/worksheets/a.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>"
        )


def test_workbooks_of_several_states_are_merged(tmp_path, capsys):
    title, rows = (
        ["2014-2015 County to County Migration Inflow"],
        list(csv.reader(INFLOW.splitlines())),
    )
    write_workbook(tmp_path / "nm.xlsx", [title, *rows, ["Source: IRS"]])
    other_row = [1, 1, 35, 13, "NM", "Doña Ana", 30, 31, 32]
    write_workbook(tmp_path / "al.xlsx", [title, other_row, [1, 1, 57, 9, "FR", "Other", *"ddd"]])
    write_workbook(tmp_path / "notes.xlsx", [["State-to-State Migration Inflow"]])
    national, flows = (
        county_files.read_flows(INFLOW.encode()),
        county_files.read_years([tmp_path], None)[2015]["in"],
    )
    assert flows.moves == national.moves | {(35013, 1001): (30, 31, 32)}
    assert flows.totals == national.totals and flows.suppressed_count == 2
    assert "1 workbooks are not used" in capsys.readouterr().out

    write_workbook(tmp_path / "copy.xlsx", [title, [*other_row[:-1], 99]])
    with pytest.raises(ValueError, match="copy.xlsx: row 2: 35013 to 01001 came before"):
        county_files.read_years([tmp_path], None)
    (tmp_path / "countyinflow1415.csv").write_text(INFLOW)
    assert county_files.read_years([tmp_path], None) == {2015: {"in": national}}
    (tmp_path / "damaged.xls").write_text("text")
    with pytest.raises(ValueError, match="damaged.xls: it is not a readable workbook"):
        county_files.read_years([tmp_path], None)


def test_published_workbooks_equal_their_converted_rows():
    years = county_files.read_years([model_fixtures.find_data_file("irs_workbooks")], None)
    assert {year: set(flows) for year, flows in years.items()} == dict.fromkeys(
        [2009, 2018], {"in", "out"}
    )
    assert years[2018]["in"].moves[10003, 10001] == (1028, 2012, 49672)
    assert years[2018]["out"].moves[10001, 10003] == (787, 1369, 41422)
    for direction, side in ("in", 1), ("out", 0):
        path = model_fixtures.find_data_file(
            f"irs_county_from_xls/county{direction}flow0809.csv.gz"
        )
        header, *lines = gzip.decompress(path.read_bytes()).splitlines()
        delaware_lines = [line for line in lines if line.startswith(b"10,")]
        expected = county_files.read_flows(b"\n".join([header, *delaware_lines]))
        assert years[2009][direction] == expected
        assert {pair[side] // 1000 for pair in expected.moves} == {10}


def test_the_published_files():
    flows = county_files.read_years(
        [model_fixtures.find_data_file("irs_county_raw/countyinflow1415.csv.gz")], None
    )
    assert len(flows[2015]["in"].moves) == 36_001
    table = model_fixtures.find_data_file("county_econ/CAINC1__ALL_AREAS_1969_2021.csv.gz")
    data = counties.assemble_counties(flows, county_files.read_series(table, 3, 2015), {})
    assert len(data.codes) == 3141 and data.target.isnan().sum() == 52
    assert data.features.isfinite().all()


@pytest.fixture
def agencies(tmp_path, monkeypatch):
    """A local server with 30 counties' files. The last has no flow, and the first no income."""
    codes, site = [1000 * (1 + i // 5) + 1 + i for i in range(30)], tmp_path / "site"
    site.mkdir()
    pairs = [(a, b) for a in codes[:-1] for b in codes[:-1] if (a + 2 * b) % 5 == 0]
    pairs = dict.fromkeys(pairs + [(code, code) for code in codes])
    lines = "".join(
        f"{a // 1000},{a % 1000},{b // 1000},{b % 1000},XX,X,{10 + (a + b) % 31},50,{a}\n"
        for a, b in pairs
    )
    (site / "countyinflow1112.csv").write_text(HEADER + lines)
    (site / "countyoutflow1112.csv").write_text(
        HEADER.replace("y1", "y3").replace("y2", "y1").replace("y3", "y2") + lines
    )
    table = "GeoFIPS,GeoName,LineCode,2011,2013\n" + ' "01000","State",3,1,1\n'
    for code in codes:
        income = "(NA)" if code == codes[0] else 30_000 + code
        table += f' "{code:05}","Doña, NM",2,5,5\n "{code:05}","Doña, NM",3,1,{income}\n'
    table += '"Note: See the footnotes."\n"Last updated: November 16, 2022; revised"\n'
    with zipfile.ZipFile(site / "CAINC1.zip", "w") as archive:
        archive.writestr("CAINC1__ALL_AREAS_2011_2013.csv", table.encode("latin-1"))
        archive.writestr("CAINC1_AL_2011_2013.csv", "not read")
    centres = [f"{c // 1000:02},{c % 1000:03},+{30 + c // 1000},-0{70 + c % 1000}" for c in codes]
    (site / "centres.txt").write_text("\n".join(["STATEFP,COUNTYFP,LATITUDE,LONGITUDE", *centres]))
    borders = [f"A\t{a:05}\tB\t{b:05}" for a, b in itertools.pairwise(codes)]
    (site / "borders.txt").write_text("\n".join(borders))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        files = dict(IRS="", BEA="CAINC1.zip", CENTERS="centres.txt", ADJACENCY="borders.txt")
        for name, file in files.items():
            monkeypatch.setattr(county_files, name, f"http://127.0.0.1:{server.server_port}/{file}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield site
        server.shutdown()


def test_from_the_download_to_a_prediction_for_every_county(agencies, tmp_path, monkeypatch):
    monkeypatch.setattr(methods, "SETTINGS", {"amcn": amcn.Settings(epochs=5)})
    options = Options(download=str(tmp_path / "data"), years=(2012,), out=str(tmp_path / "out"))
    command.run(options)
    with (tmp_path / "out/predictions-0.csv").open() as file:
        first, second, *rest = rows = list(csv.DictReader(file))
    assert len(rest) == 28 and all(20_000 < float(row["predicted"]) < 50_000 for row in rows)
    assert (first["fips"], first["split"], first["actual"]) == ("01001", "no target", "")
    assert float(second["actual"]) == 31_002
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert len(results["table"]) == 11 and len(results["attention"]) == 9
    assert (tmp_path / "out/errors-0.png").exists()

    (agencies / "CAINC1.zip").unlink()  # what has been fetched is not fetched again
    with pytest.raises(ValueError, match="flows of 2012 are later than 2011"):
        command.load_counties(replace(options, target_year=2011))
    with pytest.raises(ValueError, match="no year 2030, only 2011 to 2013"):
        command.load_counties(replace(options, target_year=2030))
    with pytest.raises(ValueError, match="countyinflow1213.csv: HTTP Error 404"):
        command.load_counties(replace(options, years=(2013,)))
    assert len(list((tmp_path / "data").iterdir())) == 5


def test_income_stays_out_by_default_and_packing_changes_nothing(agencies, tmp_path):
    plain = agencies / "countyinflow1112.csv"
    changed = plain.read_text().replace(",50,1", ",50,77")
    (tmp_path / "countyinflow1112.csv.gz").write_bytes(gzip.compress(changed.encode()))
    with zipfile.ZipFile(tmp_path / "1112migrationdata.zip", "w") as archive:
        archive.writestr("data/CountyInflow1112.csv", changed)
    for irs_income in False, True:
        first, *others = (
            command.load_counties(
                Options((str(path),), str(agencies / "CAINC1.zip"), irs_income=irs_income)
            )
            for path in [plain, *tmp_path.glob("*1112*")]
        )
        assert [first.features.equal(other.features) for other in others] == [not irs_income] * 2


def test_the_example_in_the_docs_learns_with_the_file_alone(tmp_path):
    error, *_ = job_runner.run_example("amcn", ["amcn.py"], "", tmp_path).split()
    assert float(error) < 0.3
