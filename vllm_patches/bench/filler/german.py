"""German paragraphs, with a blank line between them."""

TEXT = """
Der Wochenmarkt wird noch vor Sonnenaufgang hinter der Kirche aufgebaut. Viele Stände gehören seit
Generationen denselben Familien. Die ersten Kunden sind meistens Köche, die nicht lange über Preise reden. Am
Vormittag ist zwischen den Kisten kaum noch ein Durchkommen. Ein Händler verkauft nur Knöpfe, ein anderer
schleift Messer und Scheren. Gegen Mittag wird das Obst billiger, weil niemand es wieder einladen will. Danach
kommt die Kehrmaschine, und der Platz gehört wieder den Tauben. Im Winter gibt es heißen Apfelsaft aus einem
Kupferkessel.

Ein gutes Roggenbrot braucht vor allem Zeit. Der Sauerteig wird am Abend angesetzt und ruht über Nacht unter
einem Tuch. Am Morgen kommen Mehl, Salz und etwas Kümmel hinzu. Der Teig klebt stark und lässt sich nur mit
nassen Händen formen. Sobald die Oberfläche feine Risse zeigt, darf der Laib in den Ofen. Die Hitze ist
anfangs sehr hoch und wird dann langsam gesenkt. Anschneiden sollte man das Brot erst am nächsten Tag. In
einem Topf aus Ton bleibt es länger als eine Woche frisch.

Die Störche kehren Ende März in das Dorf am Fluss zurück. Das Männchen kommt zuerst und bessert das alte Nest
auf der Molkerei aus. Mit den Jahren ist der Bau so schwer geworden, dass das Dach gestützt werden musste. Auf
den feuchten Wiesen finden die Vögel Frösche, Mäuse und Würmer. Wenn gemäht wird, laufen sie dicht hinter dem
Traktor her. Die Jungen üben im Juli tagelang das Fliegen. Im August sammeln sich alle und ziehen nach Süden.
Einige bleiben inzwischen auch den Winter über hier.

Die Berghütte ist nur zu Fuß zu erreichen. Der Aufstieg dauert vier Stunden und führt zuletzt über ein steiles
Geröllfeld. Lebensmittel bringt zweimal im Sommer ein Hubschrauber. Das Wasser stammt aus einer Quelle, die im
Herbst manchmal versiegt. Geschlafen wird in einem großen Lager unter dem Dach. Um zehn Uhr löscht die Wirtin
das Licht, denn viele Gäste brechen früh auf. Seinen Abfall muss jeder selbst ins Tal tragen. Bei klarem
Wetter sieht man von der Terrasse mehr als vierzig Gipfel.

In der Glashütte geht der Ofen das ganze Jahr nicht aus. Sand, Soda und Kalk schmelzen darin zu einer zähen
Masse. Der Glasmacher nimmt mit der Pfeife einen glühenden Tropfen auf und dreht ihn ohne Pause. Dann bläst er
ihn in eine Form aus nassem Buchenholz. Stiel und Fuß werden von einem Gehilfen angesetzt. Jedes Stück muss
über viele Stunden abkühlen, sonst springt es. Die Ausbildung dauert drei Jahre, doch sicher wird die Hand
erst viel später. Scherben wandern am Abend zurück in die Schmelze.

Das Watt fällt zweimal am Tag trocken. Was wie eine leere Fläche aussieht, steckt voller Muscheln, Schnecken
und Krebse. Zugvögel fressen sich hier die Reserven für ihre lange Reise an. Wanderer sollten nie ohne Führer
hinausgehen, weil plötzlich Nebel aufziehen kann. Die Flut füllt zuerst die tiefen Rinnen und schneidet so den
Rückweg ab. Auf den Sandbänken ruhen Seehunde mit ihren Jungen. Nach jedem schweren Sturm müssen die Wege neu
markiert werden. Dazu steckt man junge Birken in den Schlick.

Der Chor probt jeden Donnerstag in der Turnhalle der Grundschule. Vorsingen muss niemand, und viele Mitglieder
können keine Noten lesen. Die Leiterin singt jede Stimme so lange vor, bis sie sitzt. An Tenören fehlt es seit
der Gründung. In der Pause gibt es Tee und selbst gebackenen Kuchen. Zweimal im Jahr findet ein Konzert statt,
eines davon im Freien. Beim letzten Mal wehte der Wind die Blätter des Pianisten in den Teich. Er spielte
auswendig weiter und bekam den größten Beifall des Abends.

Die Reben am Steilhang werden noch immer von Hand gepflegt. Im Januar schneidet der Winzer fast das ganze alte
Holz zurück. Der dunkle Schiefer speichert die Wärme des Tages und gibt sie nachts wieder ab. Gefürchtet sind
späte Fröste und Hagel kurz vor der Ernte. Zur Lese reisen Freunde und Verwandte aus der ganzen Gegend an.
Eine kleine Zahnradbahn bringt die vollen Kisten hinunter zur Straße. Der Most gärt bis zum Frühjahr in einem
kühlen Keller. Viele Nachbarn haben die mühsame Arbeit längst aufgegeben.

Eine Fahrradkette hält länger, wenn man sie sauber hält. Staub und altes Öl bilden eine Paste, die das Metall
abschleift. Nach einer Fahrt im Regen genügt meist ein trockener Lappen. Ein Tropfen Öl auf jedes Glied reicht
völlig aus. Bei dieser Gelegenheit lohnt sich auch ein Blick auf die Bremsen. Reifen verlieren selbst ohne
Loch jede Woche etwas Luft. Wer im Winter fährt, sollte das Streusalz regelmäßig abspülen. Mit zehn Minuten
Pflege am Wochenende lassen sich die meisten Pannen vermeiden.

Der Nachtzug fährt kurz nach zehn ab und erreicht die Küste im Morgengrauen. Jedes Abteil hat zwei Betten und
ein winziges Waschbecken. Der Schaffner sammelt die Fahrkarten ein und fragt nach den Wünschen für das
Frühstück. Mitten in der Nacht werden die Wagen mit einem kräftigen Ruck getrennt. Erfahrene Reisende wählen
einen Platz weit weg von den Rädern. Vor einigen Jahren sollte die Verbindung eingestellt werden. Heute ist
sie in den Ferien oft Monate vorher ausgebucht. Hunde dürfen gegen eine kleine Gebühr mitfahren.

Die Imkerin öffnet ihre Bienenstöcke nur an warmen und ruhigen Tagen. Ein wenig Rauch hält die Tiere
friedlich. Im Mai wachsen die Völker so schnell, dass sie leicht schwärmen. Der erste Honig des Jahres stammt
vom Raps und wird fast weiß. Später liefern Linden und Tannen dunklere Sorten. Geschleudert wird in der
Waschküche bei geschlossenem Fenster. Im Herbst bekommen die Bienen Zuckerwasser als Ersatz für ihre Vorräte.
Den Winter verbringen sie dicht gedrängt und wärmen sich gegenseitig durch Zittern.

Die alte Mühle am Bach war lange dem Verfall überlassen. Ein Verein hat das Dach gedeckt und ein neues Rad aus
Eiche gebaut. Die Zähne des Getriebes bestehen aus Holz und lassen sich einzeln austauschen. An jedem ersten
Sonntag im Monat wird wieder Korn gemahlen. Dann zittert das ganze Haus, und feiner Staub liegt auf allen
Balken. Kinder dürfen die Säcke mit einer Winde nach oben ziehen. In trockenen Sommern reicht das Wasser nur
für eine Stunde. Das Mehl wird im Hofladen nebenan verkauft.
"""
