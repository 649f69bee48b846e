"""French paragraphs, with a blank line between them."""

TEXT = """
Le canal traverse la plaine en ligne droite, entre deux rangées de platanes. Les péniches y transportaient
autrefois du blé, du sable et du charbon. On n'y croise plus guère que des bateaux de plaisance. À chaque
écluse, il faut attendre un quart d'heure que le bassin se remplisse. Les cyclistes ont adopté l'ancien chemin
de halage. En hiver, on vide certains biefs pour réparer les berges. Les hérons en profitent pour pêcher dans
les flaques. Au printemps, l'eau revient et les loueurs repeignent leurs barques.

La confiture d'abricots demande des fruits bien mûrs et un peu de patience. On les coupe en deux la veille,
puis on les laisse reposer dans le sucre. Le lendemain, la bassine est mise sur un feu vif. Il faut remuer
sans arrêt et retirer l'écume avec une cuillère. Une goutte versée sur une assiette froide indique si la
cuisson est finie. Certains ajoutent quelques amandes tirées des noyaux. Les pots sont retournés jusqu'à ce
qu'ils refroidissent. Ils se gardent ensuite deux ans à l'abri de la lumière.

Les marmottes passent près de la moitié de l'année sous la terre. Leur cœur ne bat alors que quelques fois par
minute. Elles sortent en avril, très amaigries, quand la neige couvre encore les pentes. Tout l'été, elles
mangent des fleurs et des jeunes pousses. L'une d'elles surveille le ciel pendant que les autres broutent. Un
seul sifflement annonce un aigle, plusieurs signalent un renard. Les petits jouent à se renverser devant le
terrier. En octobre, la famille bouche l'entrée avec du foin.

Le cinéma du quartier ne compte qu'une salle, aux fauteuils de velours rouge. Il a failli devenir un
supermarché, mais les habitants s'y sont opposés. Des bénévoles tiennent aujourd'hui la caisse à tour de rôle.
Le mercredi après-midi est réservé aux dessins animés. Une fois par mois, un pianiste accompagne un film muet.
Le vieux projecteur est exposé dans le hall, sous une affiche jaunie. On ne vend ni bonbons ni boissons. Après
la séance, les spectateurs discutent longtemps sur le trottoir.

Un luthier choisit son bois plusieurs années avant de s'en servir. La table d'un violon est en épicéa, le fond
en érable. Chaque pièce est creusée à la gouge, puis affinée avec de minuscules rabots. L'artisan la tapote
près de son oreille pour juger de l'épaisseur. Le vernis est posé en une dizaine de couches très fines. Il
sèche lentement devant une fenêtre ouverte. L'instrument ne trouve sa voix qu'après des mois de jeu. Son
propriétaire le rapporte chaque automne pour un réglage.

Dans les marais salants, l'eau de mer circule d'un bassin à l'autre. Le soleil et le vent la font évaporer peu
à peu. Le paludier règle le débit avec de simples ardoises. Le gros sel se dépose sur l'argile, où il prend sa
couleur grise. Par temps sec, une fine pellicule blanche se forme à la surface. On la cueille le soir avec un
long râteau. Un orage suffit à interrompre la récolte pour une semaine. La mauvaise saison sert à curer les
fossés.

Le jardin partagé occupe un terrain où se dressait une usine de chaussures. Il a fallu apporter de la terre
propre par camions entiers. Chaque famille dispose d'une parcelle grande comme une chambre. Les outils sont
rangés dans une cabane commune. On arrose avec la pluie recueillie sur le toit voisin. Les courgettes
réussissent si bien que personne n'en veut plus en août. Deux ruches ont été installées près du mur. La liste
d'attente s'allonge d'année en année.

Le train de nuit quitte la gare un peu avant dix heures. Les voyageurs déplient leurs draps et se partagent
les couchettes. Celles du haut sont plus calmes, mais il y fait chaud. Le contrôleur note l'arrêt de chacun
pour le réveiller à temps. Vers trois heures, le convoi est coupé en deux dans une gare déserte. On entend des
voix, un choc, puis plus rien. À l'aube, les montagnes apparaissent derrière le rideau. Le café est servi dans
des gobelets en carton.

Les champignons sortent une dizaine de jours après une bonne pluie. Les habitués partent tôt et ne révèlent
jamais leurs coins. Ils emportent un panier, car un sac abîme la cueillette. Les cèpes aiment les chênes,
tandis que les girolles préfèrent la mousse. Au moindre doute, mieux vaut consulter un pharmacien. Les plus
beaux spécimens sont poêlés le soir même avec de l'ail. Les autres sèchent sur un fil au-dessus du poêle. Ils
parfumeront les soupes jusqu'à Pâques.

L'école de voile accueille les enfants dès qu'ils savent nager. La première leçon consiste à chavirer exprès
dans le port. Ils apprennent ensuite à sentir d'où vient le vent. Les petits bateaux se suivent comme des
canetons derrière le moniteur. Quand la brume tombe, on reste à terre pour faire des nœuds. Les gilets sont
rincés chaque soir et suspendus au grenier. Le stage se termine par une course autour de l'île. Le dernier
arrivé reçoit lui aussi une médaille.

La relieuse travaille seule dans un atelier qui sent la colle et le cuir. On lui confie surtout des livres de
cuisine et des albums de famille. Elle démonte les cahiers un par un et répare les pages déchirées. La couture
se fait avec du fil de lin ciré. Le volume passe ensuite une nuit sous la presse. Le titre est doré à chaud,
lettre après lettre. Une erreur à ce stade oblige à tout recommencer. Les clients attendent souvent plusieurs
mois.
"""
